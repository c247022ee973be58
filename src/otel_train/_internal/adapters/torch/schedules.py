"""Learning-rate schedules: where they stand, and where they end."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

from otel_train._internal.adapters.torch import dynamo, errors
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import local, runs

_NAMES_A_TOTAL = re.compile(r"(num_|n_)?(total|max|train|training)(_train|_training)?_(steps|iters|iterations|epochs)")
_DECAYED = 0.1


class ScheduleProbe(Probe):
    name = "watching learning-rate schedules"

    def __init__(self) -> None:
        super().__init__()
        self._schedules: weakref.WeakKeyDictionary[Any, facts.LoopCounter | None] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        self._watch(lr_scheduler.LRScheduler, "step")  # which its constructor calls
        for composite in lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler:
            self._watch(composite, "step")
            self._watch(composite, "__init__")

    def announce(self, optimizer: Any) -> None:
        """By an optimizer's first update, its schedules have been restored if they are going to be."""
        try:
            for schedule, progress in list(self._schedules.items()) if self.on else ():
                if progress is not None and schedule.optimizer is optimizer:
                    progress.total = last_step(schedule)
                    self._report(Emitter.counter_begin, progress, schedule)
        except Exception as error:
            self.fail(error)

    def _watch(self, kind: type, name: str) -> None:
        original = getattr(kind, name)

        @dynamo.transparent
        @stands_for(original)
        def wrapper(schedule: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = original(schedule, *args, **kwargs)
            except BaseException as error:
                errors.passing(error)
                raise
            if not dynamo.is_tracing() and self.on:
                self._moved(schedule)
            return result

        self.replace(kind, name, wrapper)

    @dynamo.hidden
    def _moved(self, schedule: Any) -> None:
        if type(schedule).__hash__ is None:
            return
        try:
            if (progress := self._schedules.get(schedule)) is not None:
                self._report(Emitter.counter_move, progress, schedule)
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
        counting = schedule._schedulers[0] if isinstance(schedule, lr_scheduler.ChainedScheduler) else schedule
        if type(position := counting.last_epoch) is int:
            thread = local.thread
            fact(thread.emit, progress, position)
            if thread.must_check_in:
                runs.check_in(thread)


def last_step(schedule: Any) -> int | None:
    """After how many of its steps the schedule is over. None if it has no end, as a warm-up has not."""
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
