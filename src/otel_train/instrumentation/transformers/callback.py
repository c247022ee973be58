"""The callback for the Trainer of Transformers."""

from __future__ import annotations

import math
from typing import Any

from transformers import trainer as trainer_module
from transformers.trainer_callback import TrainerCallback

from otel_train._internal.adapters.transformers.trainer import TrainerFitCallback, TrainerProbe
from otel_train._internal.hooks.instrumentor import switch_on
from otel_train.adapter import guarded, log

# These have metrics of their own. The Trainer's logged loss is also a mean that leaves out NaN.
_NOT_SCALARS = ("loss", "learning_rate", "grad_norm", "epoch")


class TelemetryCallback(TrainerFitCallback, TrainerCallback):
    """Reports a `Trainer`, or any subclass of it."""

    def __init__(self) -> None:
        switch_on("torch")
        TrainerProbe.of(trainer_module)

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.fit:
            self.fit.resumed(state.global_step)

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if self.fit:
            self.fit.enter("epoch")
            in_epoch = _steps_in_epoch(args, state, train_dataloader)
            left = in_epoch and in_epoch - state.global_step % in_epoch
            self.fit.plan(steps=state.max_steps - state.global_step, epoch_steps=left)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.fit and not self.fit.in_step:
            self._flos = self._trainer.current_flos
            self.fit.begin_step()

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.fit and self.fit.in_step:
            self.fit.end_step(flops=float(self._trainer.current_flos - self._flos))

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.fit:
            self.fit.leave("epoch")

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        log({name: value for name, value in (logs or {}).items() if name not in _NOT_SCALARS})

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.fit and control.should_training_stop and state.global_step < state.max_steps:
            callbacks = self._trainer.callback_handler.callbacks
            stoppers = [each for each in callbacks if hasattr(each, "early_stopping_patience_counter")]
            early = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
            self.end_fit(reason="early_stopping" if early else "requested")


def _steps_in_epoch(args: Any, state: Any, loader: Any) -> int | None:
    """None unless it is certain: releases differ on whether an epoch's last, short accumulation is a step."""
    if args.max_steps <= 0 and state.max_steps % args.num_train_epochs == 0:
        return int(state.max_steps // args.num_train_epochs) or None
    try:
        steps = len(loader) / args.gradient_accumulation_steps
    except TypeError:
        return None
    return int(steps) or None if steps == math.floor(steps) else None
