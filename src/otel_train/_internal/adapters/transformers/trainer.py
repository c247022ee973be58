"""What the Trainer's callbacks can't see: each step's loss, and where evaluations and checkpoints begin."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks import failures
from otel_train._internal.hooks.probe import Arguments
from otel_train.adapter import Fit, FitCallback, FrameworkProbe, checkpoint, evaluation

_MAIN_ARGUMENTS = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs")


class TrainerFitCallback(FitCallback):
    """The probe begins and ends its fit, since a callback is told neither its trainer nor of an exception."""

    _trainer: Any = None


def callback_of(trainer: Any) -> TrainerFitCallback | None:
    return next((each for each in trainer.callback_handler.callbacks if isinstance(each, TrainerFitCallback)), None)


class TrainerProbe(FrameworkProbe):
    name = "watching the Trainer"

    def install(self) -> None:
        trainer = self.module.Trainer
        self._following: set[type] = set()
        self.surround(trainer, "train", self._training)
        for name in ("evaluate", "_evaluate"):  # a subclass may replace the first
            self.surround(trainer, name, lambda _: evaluation())
        self.surround(trainer, "_save_checkpoint", self._saving)
        self.surround(trainer, "save_model", _saving_model)
        self.surround(
            trainer, "_load_from_checkpoint", lambda given: checkpoint(given["resume_from_checkpoint"], "load")
        )

    @contextlib.contextmanager
    def _training(self, given: Arguments) -> Iterator[None]:
        trainer = given["self"]
        if (callback := callback_of(trainer)) is None:
            yield
            return
        self._follow_losses(type(trainer))
        model, args = None if trainer.model_init else trainer.model, trainer.args
        callback.fit = Fit("transformers", model=model, run_name=_run_name(args), hyperparameters=_arguments(args))
        callback._trainer = trainer
        try:
            yield
        except BaseException as error:
            callback.end_fit(error)
            raise
        finally:
            callback.end_fit()
            callback._trainer = None

    def _follow_losses(self, kind: Any) -> None:
        """Wraps `training_step` on the trainer's own class, since subclasses override it."""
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
            if type(trainer) is kind and self.on and (fit := Fit.current()) is not None:
                fit.add_loss(loss)
            return loss

        self.replace(kind, "training_step", training_step)

    def _saving(self, given: Arguments) -> AbstractContextManager[None]:
        trainer = given["self"]
        folder = f"{self.module.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        return checkpoint(os.path.join(trainer._get_output_dir(given["trial"]), folder))


def _saving_model(given: Arguments) -> AbstractContextManager[None]:
    # The output folder holds the earlier checkpoints too, so its size would mislead.
    return checkpoint(given["output_dir"] or given["self"].args.output_dir, sized=given["output_dir"] is not None)


def _run_name(args: Any) -> str | None:
    return None if args.run_name in (None, args.output_dir) else str(args.run_name)


def _arguments(args: Any) -> dict[str, Any]:
    """The main ones, and those that differ from their defaults. A span can't hold them all."""
    values = {field.name: (getattr(args, field.name, None), field.default) for field in dataclasses.fields(args)}
    changed = {name: value for name, (value, default) in values.items() if _is_plain(value) and value != default}
    return {**{name: values[name][0] for name in _MAIN_ARGUMENTS}, **changed}


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str)
