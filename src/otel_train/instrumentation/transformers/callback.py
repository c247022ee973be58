"""The callback for the Trainer of Transformers, and the changes to the Trainer that it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers import trainer as trainer_module
from transformers.trainer_callback import TrainerCallback

from otel_train import checkpoint_files, failures
from otel_train.core.facts import FitPlan, Trainer
from otel_train.core.records import Epoch
from otel_train.hyperparameters import flatten
from otel_train.instrumentation.base import FrameworkProbe, switch_on
from otel_train.instrumentation.fit import Fit, FitCallback, current, guarded, state_scalars
from otel_train.instrumentation.patches import Arguments
from otel_train.intervals import evaluating

_MAIN_ARGUMENTS = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs")
_OURS_ALREADY = ("loss", "learning_rate", "grad_norm", "epoch")  # and its loss is a mean, with NaN left out


class TelemetryCallback(FitCallback, TrainerCallback):
    """Reports a `Trainer`, or any subclass of it."""

    _trainer: Any = None

    def __init__(self) -> None:
        switch_on("torch")
        TrainerProbe.of(trainer_module)

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.resumed(state.global_step)

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self._fit:
            self._fit.begin(Epoch)
            in_epoch = _steps_in_epoch(args, state, train_dataloader)
            left = in_epoch and in_epoch - state.global_step % in_epoch
            self._fit.plan(FitPlan(state.max_steps - state.global_step, None, left))

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit and not self._fit.in_step:
            self._flos = self._trainer.current_flos
            self._fit.begin_step()

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit and self._fit.in_step:
            self._fit.end_step(flops=float(self._trainer.current_flos - self._flos))

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.leave(Epoch)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        state_scalars({name: value for name, value in (logs or {}).items() if name not in _OURS_ALREADY})

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit and control.should_training_stop and state.global_step < state.max_steps:
            callbacks = self._trainer.callback_handler.callbacks
            stoppers = [each for each in callbacks if hasattr(each, "early_stopping_patience_counter")]
            early = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
            self._end_fit(reason="early_stopping" if early else "requested")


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

        @functools.wraps(original)
        def training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                loss = original(trainer, *args, **kwargs)
            except BaseException as error:
                failures.passing(error)
                raise
            if type(trainer) is kind and self.on and current.fit is not None:
                current.fit.add_loss(loss)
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


def _steps_in_epoch(args: Any, state: Any, loader: Any) -> int | None:
    """Releases differ on whether a last, short accumulation is a step, so only what the plan confirms."""
    if args.max_steps <= 0 and state.max_steps % args.num_train_epochs == 0:
        return int(state.max_steps // args.num_train_epochs) or None
    try:
        steps = len(loader) / args.gradient_accumulation_steps
    except TypeError:
        return None
    return int(steps) or None if steps == math.floor(steps) else None


def _run_name(args: Any) -> str | None:
    return None if args.run_name in (None, args.output_dir) else str(args.run_name)


def _chosen_arguments(args: Any) -> dict[str, Any]:
    """There are more than a span can hold: the main ones, and those that differ from their defaults."""
    values = {field.name: (getattr(args, field.name, None), field.default) for field in dataclasses.fields(args)}
    changed = {name: value for name, (value, default) in values.items() if _is_plain(value) and value != default}
    return {**{name: values[name][0] for name in _MAIN_ARGUMENTS}, **changed}


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str)
