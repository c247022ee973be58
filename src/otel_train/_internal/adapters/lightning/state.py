"""What a Lightning trainer's state says: how many steps are left, and what its module has given to `self.log`.

Its `global_step` is no count of steps: it counts each optimizer's updates.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

from otel_train.adapter import Fit, log


def plan_automatic(fit: Fit, trainer: Any, batches_done: int) -> None:
    batches, now = trainer.num_training_batches, trainer.accumulate_grad_batches
    by_steps, epochs = _updates_left(trainer), _later_epochs(trainer)
    if not math.isfinite(batches):
        _plan_without_length(fit, trainer, by_steps, epochs)
        return
    in_epoch = math.ceil(batches / now) - batches_done // now
    later = None if epochs is None else _steps_in_later_epochs(trainer, epochs)
    _plan(fit, trainer, by_steps, in_epoch, later)


def plan_manual(fit: Fit, trainer: Any, batches_done: int, steps_per_batch: float, updates_per_step: float) -> None:
    """Under manual optimisation the rates come from the steps so far."""
    batches, updates, epochs = trainer.num_training_batches, _updates_left(trainer), _later_epochs(trainer)
    by_steps = math.ceil(updates / updates_per_step) if updates is not None and updates_per_step else None
    if not math.isfinite(batches):
        _plan_without_length(fit, trainer, by_steps, None if batches_done else epochs)
        return
    in_epoch = round((batches - batches_done) * steps_per_batch)
    _plan(fit, trainer, by_steps, in_epoch, None if epochs is None else epochs * round(batches * steps_per_batch))


def stop_reason(trainer: Any) -> str | None:
    if not trainer.should_stop:
        return None
    if (seconds := _seconds_left(trainer)) is not None and seconds <= 0:
        return "max_time"
    for stopper in trainer.early_stopping_callbacks:
        has_reason = getattr(getattr(stopper, "stopping_reason", None), "value", 0)
        if has_reason or stopper.stopped_epoch or stopper.wait_count >= max(1, stopper.patience):
            return "early_stopping"
    return "requested"


def _plan(fit: Fit, trainer: Any, by_steps: int | None, in_epoch: int, later: int | None) -> None:
    limits = [each for each in (by_steps, None if later is None else in_epoch + later) if each is not None]
    fit.plan(steps=min(limits, default=None), epoch_steps=in_epoch, seconds=_seconds_left(trainer))


def _plan_without_length(fit: Fit, trainer: Any, by_steps: int | None, later_epochs: int | None) -> None:
    fit.plan(steps=by_steps, epochs=None if later_epochs is None else later_epochs + 1, seconds=_seconds_left(trainer))


def _updates_left(trainer: Any) -> int | None:
    return None if trainer.max_steps == -1 else max(0, trainer.max_steps - trainer.global_step)


def _later_epochs(trainer: Any) -> int | None:
    return None if trainer.max_epochs in (None, -1) else max(0, trainer.max_epochs - trainer.current_epoch - 1)


def _steps_in_later_epochs(trainer: Any, epochs: int) -> int:
    batches, first = trainer.num_training_batches, trainer.current_epoch + 1
    schedule = next((each for each in trainer.callbacks if hasattr(each, "get_accumulate_grad_batches")), None)
    if schedule is None:
        return int(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
    starts = [first, *(epoch for epoch in schedule.epochs if first < epoch < first + epochs)]
    return sum(
        (end - start) * math.ceil(batches / schedule.get_accumulate_grad_batches(start))
        for start, end in zip(starts, [*starts[1:], first + epochs], strict=True)
    )


def _seconds_left(trainer: Any) -> float | None:
    left = [each.time_remaining() for each in trainer.callbacks if type(each).__name__ == "Timer"]
    return min((seconds for seconds in left if seconds is not None), default=None)


class LoggedValues:
    """Lightning keeps each until the next, and the last epoch's validation loss is not that of this step."""

    def __init__(self) -> None:
        self._reported: dict[str, Any] = {}  # a tensor weakly, since it may have a graph

    def report(self, trainer: Any) -> None:
        new = {}
        # `trainer.callback_metrics` would compute them again, with a wait for the device and perhaps a collective.
        for name, value in trainer._logger_connector._callback_metrics.items():
            before = self._reported.get(name)
            if value is not (before() if type(before) is weakref.ref else before):
                new[name] = value
                self._reported[name] = weakref.ref(value) if type(value).__weakrefoffset__ else value
        if new:
            log(new)
