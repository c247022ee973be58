"""What the Trainer's callbacks can't see: each step's loss, and where evaluations and checkpoints begin."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.facts import Trainer
from otel_train._internal.hooks import checkpoint_files, failures
from otel_train._internal.hooks.fit import Fit, current
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.hooks.scopes import evaluating
from otel_train._internal.readers import read

_MAIN_ARGUMENTS = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs")


class TrainerProbe(FrameworkProbe):
    name = "watching the Trainer"

    def install(self) -> None:
        trainer = self.module.Trainer
        self._following: set[type] = set()
        self.surround(trainer, "train", self._training)
        for name in ("evaluate", "_evaluate"):  # a subclass may replace the first
            self.surround(trainer, name, lambda _: evaluating())
        self.surround(trainer, "_save_checkpoint", self._saving)
        self.surround(trainer, "save_model", _saving_model)
        self.surround(trainer, "_load_from_checkpoint", checkpoint_files.at("load", "resume_from_checkpoint"))

    @contextlib.contextmanager
    def _training(self, given: Arguments) -> Iterator[None]:
        from otel_train.instrumentation.transformers.callback import TelemetryCallback

        trainer = given["self"]
        callbacks = trainer.callback_handler.callbacks
        callback = next((each for each in callbacks if isinstance(each, TelemetryCallback)), None)
        added = callback is None
        if callback is None and self.automatic:
            callbacks.append(callback := TelemetryCallback())
        if callback is None:
            yield
            return
        self._follow_losses(type(trainer))
        described = Trainer("transformers", _run_name(trainer.args), flatten(_chosen_arguments(trainer.args)))
        callback._trainer, callback._fit = trainer, Fit(described, None if trainer.model_init else trainer.model)
        try:
            yield
        except BaseException as error:
            callback._end_fit(error)
            raise
        finally:
            callback._end_fit()
            callback._trainer = None
            if added:
                trainer.remove_callback(callback)

    def _follow_losses(self, kind: Any) -> None:
        """No callback is told a step's own loss. Subclasses replace the method that returns it."""
        if kind in self._following:
            return
        self._following.add(kind)
        original = kind.training_step

        @stands_for(original)
        def training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                loss = original(trainer, *args, **kwargs)
            except BaseException as error:
                failures.passing(error)
                raise
            if type(trainer) is kind and self.on and current.fit is not None:
                current.fit.add_loss(read(loss))
            return loss

        self.replace(kind, "training_step", training_step)

    def _saving(self, given: Arguments) -> AbstractContextManager[None]:
        trainer = given["self"]
        folder = f"{self.module.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        return checkpoint_files.recorded("save", os.path.join(trainer._get_output_dir(given["trial"]), folder))


def _saving_model(given: Arguments) -> AbstractContextManager[None]:
    # The output folder holds the earlier checkpoints too, so its size would mislead.
    return checkpoint_files.recorded(
        "save", given["output_dir"] or given["self"].args.output_dir, given["output_dir"] is not None
    )


def _run_name(args: Any) -> str | None:
    return None if args.run_name in (None, args.output_dir) else str(args.run_name)


def _chosen_arguments(args: Any) -> dict[str, Any]:
    """There are more than a span can hold: the main ones, and those that differ from their defaults."""
    values = {field.name: (getattr(args, field.name, None), field.default) for field in dataclasses.fields(args)}
    changed = {name: value for name, (value, default) in values.items() if _is_plain(value) and value != default}
    return {**{name: values[name][0] for name in _MAIN_ARGUMENTS}, **changed}


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str)
