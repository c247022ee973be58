"""Learning-rate schedules: their position and their length, from which the run's planned steps follow."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.learning.notes import Start
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import local, runs

_NAMES_A_TOTAL = re.compile(r"(num_|n_)?(total|max|train|training)(_train|_training)?_(steps|iters|iterations|epochs)")
_DECAYED = 0.1
_OVER = 0.01  # of its peak: a schedule that had come down so far was over, and the next is meant to be new
# These go on from whatever rate the optimizer has been given.
_WITHOUT_MEMORY = lr_scheduler.ExponentialLR, lr_scheduler.StepLR, lr_scheduler.MultiplicativeLR


class ScheduleProbe(Probe):
    name = "watching learning-rate schedules"

    def __init__(self) -> None:
        super().__init__()
        self._schedules: weakref.WeakKeyDictionary[Any, facts.LoopCounter | None] = weakref.WeakKeyDictionary()
        self._unmoved: weakref.WeakKeyDictionary[Any, tuple[Start, float]] = weakref.WeakKeyDictionary()
        self._is_awaited = False  # the same, and quicker to ask

    def install(self) -> None:
        composites = lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler
        # A plain schedule's constructor calls `step`, and a composite's does not.
        for kind, name in (lr_scheduler.LRScheduler, "step"), *itertools.product(composites, ("step", "__init__")):
            self.replace(kind, name, wrapping.followed_by(getattr(kind, name), self._moved))

    def report_start(self, optimizer: Any) -> None:
        """For an optimizer's first update, by when the script has restored its schedules from any checkpoint."""
        try:
            for schedule, progress in list(self._schedules.items()) if self.on else ():
                if progress is not None and schedule.optimizer is optimizer:
                    progress.total = last_step(schedule)
                    self._report(Emitter.counter_begin, progress, schedule)
        except Exception as error:
            self.fail(error)

    def describe_start(self, optimizer: Any, start: Start) -> None:
        """A schedule at its beginning may yet be told the epoch, so only its first move shows that it starts anew."""
        for schedule, progress in list(self._schedules.items()) if self.on else ():
            if (
                progress is not None
                and schedule.optimizer is optimizer
                and (position := _position(schedule)) is not None
            ):
                start.schedule_goes_on = start.schedule_goes_on or (position > 1 and start.follows_a_load)
                group = optimizer.param_groups[0]
                peak = group.get("max_lr", group.get("initial_lr"))
                is_next = start.loaded_rate is not None and type(peak) is float and start.loaded_rate < _OVER * peak
                rate = vars(schedule).get("_last_lr", [None])[0]
                if (
                    position == 0
                    and type(rate) in (int, float)
                    and type(schedule) not in _WITHOUT_MEMORY
                    and not is_next
                ):
                    self._unmoved[schedule], self._is_awaited = (start, rate), True

    @dynamo.hidden
    def _moved(self, schedule: Any, _: Any) -> None:
        if not self.on or type(schedule).__hash__ is None:
            return
        try:
            if (progress := self._schedules.get(schedule)) is not None:
                self._report(Emitter.counter_move, progress, schedule)
                if self._is_awaited and (unmoved := self._unmoved.pop(schedule, None)):
                    unmoved[0].schedule_rate = unmoved[1] if _position(schedule) == 1 else None
                    self._is_awaited = bool(self._unmoved)
            elif schedule not in self._schedules:
                for part in getattr(schedule, "_schedulers", ()):
                    if (inner := self._schedules.get(part)) is not None:
                        local.thread.emit.counter_end(inner)
                    self._schedules[part] = None
                progress = self._schedules[schedule] = facts.LoopCounter("lr_schedule", last_step(schedule))
                self._report(Emitter.counter_begin, progress, schedule)
        except Exception as error:
            self.fail(error)

    def _report(
        self, fact: Callable[[Emitter, facts.LoopCounter, float], None], progress: facts.LoopCounter, schedule: Any
    ) -> None:
        if (position := _position(schedule)) is not None:
            thread = local.thread
            fact(thread.emit, progress, position)
            if thread.must_check_in:
                runs.check_in(thread)


def _position(schedule: Any) -> int | None:
    counting = schedule._schedulers[0] if isinstance(schedule, lr_scheduler.ChainedScheduler) else schedule
    return counting.last_epoch if type(counting.last_epoch) is int else None


def last_step(schedule: Any) -> int | None:
    """The schedule's length in its own steps. None if it does not mark the end of training, as with a warm-up."""
    end: Any = None
    if isinstance(schedule, lr_scheduler.SequentialLR):
        end = last_step(schedule._schedulers[-1])
        end = end and end + sum(schedule._milestones[-1:])
    elif isinstance(schedule, lr_scheduler.ChainedScheduler):
        end = max(filter(None, map(last_step, schedule._schedulers)), default=None)
    elif isinstance(schedule, lr_scheduler.OneCycleLR):
        end = schedule.total_steps
    elif isinstance(schedule, lr_scheduler.CosineAnnealingLR):
        end = schedule.T_max
    elif isinstance(schedule, lr_scheduler.PolynomialLR):
        end = schedule.total_iters
    elif isinstance(schedule, lr_scheduler.LinearLR):
        end = schedule.total_iters if schedule.end_factor <= schedule.start_factor * _DECAYED else None
    elif isinstance(schedule, lr_scheduler.LambdaLR):
        totals = {total for function in schedule.lr_lambdas for total in _totals_used_by(function)}
        end = totals.pop() if len(totals) == 1 else None
    return round(end) if isinstance(end, int | float) and 1 <= end < 2**53 else None


def _totals_used_by(function: Callable[..., Any]) -> list[int]:
    """Whole numbers named like `num_training_steps` that the function is given, or reads from around it."""
    values: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        values = function.keywords
    elif inspect.isfunction(function):
        try:
            around = inspect.getclosurevars(function)
        except ValueError:  # a variable that is not assigned yet
            return []
        values = {**around.globals, **around.nonlocals}
    return [value for name, value in values.items() if type(value) is int and _NAMES_A_TOTAL.fullmatch(name.lower())]
