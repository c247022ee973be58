"""One call of a trainer's `fit` or `train`, as each framework's callback states it."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, TypeVar, cast

from otel_train._internal.core import facts
from otel_train._internal.core.fits import TRAINER
from otel_train._internal.core.intervals import Epoch, Evaluation, Interval, Scope, Stage
from otel_train._internal.core.pending import Value, add
from otel_train._internal.hooks.instrumentor import switch_on
from otel_train._internal.hooks.logged_values import emit_values
from otel_train._internal.host.endings import error_name
from otel_train._internal.host.stacks import frames_up_to
from otel_train._internal.runtime import NonFiniteError, ignored, local, runs
from otel_train._internal.util.diagnostics import fault, printable

_Hook = TypeVar("_Hook", bound=Callable[..., None])
_NESTING_FRAMES = 3  # a fit inside another's callback is at least so much deeper

_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Current(threading.local):
    fit: Fit | None = None


current = _Current()


class Fit:
    """The run outlasts it, so that a later save, or another fit of the same model, belongs to that run."""

    def __init__(
        self, trainer: facts.Trainer, model: object = None, marks_steps: bool = True, begins_run: bool = True
    ) -> None:
        """With `begins_run`, a model that has not been fitted before ends any inferred run."""
        self.in_step = False
        self._marks_steps = marks_steps
        self._loss: Value | None = None
        self._updates = 0
        self._open: dict[type, Scope] = {}
        self._ignored, self._checking = contextlib.ExitStack(), contextlib.ExitStack()
        self._depth = len(frames_up_to(sys._getframe(1)))
        outer = current.fit
        if outer is not None and self._depth < outer._depth + _NESTING_FRAMES:
            outer.end()  # an exception has left it with no word to its callback
        elif outer is not None and outer._marks_steps:
            self._ignored.enter_context(ignored())
        if begins_run and "torch" in sys.modules:
            switch_on("torch")
        if begins_run and not local.thread.ignored and (model is None or _trained.get(id(model)) is not model):
            if runs.is_inferred():
                runs.split()
            if model is not None:
                _trained[id(model)] = model
        self._outer, current.fit = current.fit, self
        runs.emit.fit_begin(perf_counter(), trainer)

    def resumed(self, steps: int) -> None:
        runs.emit.resumed(steps, TRAINER)

    def plan(self, plan: facts.FitPlan) -> None:
        runs.emit.fit_plan(plan)

    def begin_step(self) -> None:
        """Does nothing in a step that is under way, as for its later micro-batches."""
        if not self.in_step:
            thread = local.thread
            if thread.must_check_in:
                runs.check_in(thread, training=True)
            self.in_step, self._loss, self._updates = True, None, thread.steps
            runs.emit.fit_step_begin(perf_counter())

    def add_loss(self, loss: Value | None) -> None:
        self._loss = add(self._loss, loss)

    @property
    def has_updated(self) -> bool:
        """Whether the hooks have seen an update in this step."""
        return local.thread.steps != self._updates

    def end_step(self, samples: Value | None = None, count: int = 1, flops: float | None = None) -> None:
        if not self.in_step:
            return
        self.in_step, loss = False, self._loss
        if not self.has_updated:  # otherwise the hook has asked the device
            local.thread.steps += 1
            runs.device_steps.end_step(loss, runs.emit)
        runs.emit.fit_step_end(perf_counter(), loss, samples, None, count, flops)
        if runs.profiling is not None:
            runs.profiling.step_ended(count, in_update=False)
        if runs.raising:
            runs.stop_if_nonfinite(loss)

    def drop_step(self, error: str | None = None) -> None:
        if self.in_step:
            self.in_step = False
            runs.emit.fit_step_end(perf_counter(), self._loss, None, error or facts.DROPPED, 1, None)

    def begin_stage(self, name: str) -> None:
        self._begin(Stage(perf_counter(), name=printable(name)))

    def begin(self, kind: type[Epoch | Evaluation]) -> None:
        self._begin(kind(perf_counter()))

    def is_in(self, kind: type[Interval]) -> bool:
        return kind in self._open

    def leave(self, kind: type[Interval], error: str | None = None) -> None:
        if (scope := self._open.pop(kind, None)) is not None:
            scope.error = error
            runs.emit.scope_end(scope, perf_counter())

    def begin_check(self) -> None:
        """What follows is neither training nor evaluation."""
        self._checking.enter_context(ignored())

    def end_check(self) -> None:
        self._checking.close()

    def end(self, error: BaseException | None = None, reason: str | None = None) -> None:
        if current.fit is not self:
            return
        current.fit, name = self._outer, error_name(error)
        self.end_check()
        self.drop_step(name)
        for kind in reversed(list(self._open)):
            self.leave(kind, name)
        runs.emit.fit_end(perf_counter(), reason)
        if error is not None and not local.thread.ignored and runs.is_inferred():
            runs.finish(error, wait=False)
        self._ignored.close()

    def _begin(self, scope: Scope) -> None:
        self.leave(type(scope))
        self._open[type(scope)] = scope
        runs.emit.scope_begin(scope)


class FitCallback:
    """The part of a callback that is the same in every framework."""

    _fit: Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Launchers and tuners copy a trainer's callbacks. A copy starts afresh."""
        return type(self), ()

    def _end_fit(self, error: BaseException | None = None, reason: str | None = None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.end(error, reason)


def guarded(hook: _Hook) -> _Hook:
    """For a callback's method. A fault of ours ends the fit's reporting, and leaves the rest to the hooks."""

    @functools.wraps(hook)
    def safe(callback: FitCallback, /, *args: Any, **kwargs: Any) -> None:
        try:
            hook(callback, *args, **kwargs)
        except NonFiniteError:
            raise
        except Exception as error:
            with contextlib.suppress(Exception):
                callback._end_fit()
            fault("the trainer's callback", error)

    return cast(_Hook, safe)


def log_scalars(values: Mapping[Any, Any], reduction: str | None = None) -> None:
    """Whatever is not one number is passed over."""
    emit_values(runs.emit.scalar, values, reduction)
