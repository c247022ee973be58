"""A step that the script has begun. A step inside it adds to its loss and counts, and is not counted itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from time import perf_counter

from otel_train._internal import readers
from otel_train._internal.core.pending import Pending, Value, add
from otel_train._internal.runtime import local, runs

# A context variable, so that coroutines and threads each have their own.
innermost: ContextVar[OpenStep | None] = ContextVar("otel_train_step", default=None)


class OpenStep:
    outer: OpenStep | None = None
    ended = False
    by_step_begin = False
    count = 1
    samples: Value | None = None
    tokens: Value | None = None
    _inner_loss: Value | None = None
    _inner_samples: Value | None = None
    _inner_tokens: Value | None = None

    def begin(self, waited: float = 0.0) -> None:
        outer = innermost.get()
        if outer is not None and not outer.ended:
            self.outer = outer
        else:
            thread = local.thread
            if thread.must_check_in:
                runs.check_in(thread, training=True)
            # The thread's own emitter is faster, as it doesn't check the queue's length. The step's end checks that.
            emit = thread.emit if thread is runs.training_thread else runs.emit
            emit.step_begin(perf_counter(), waited, self.samples, self.tokens)
        innermost.set(self)

    def end(self, loss: Value | None = None, outcome: str | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        outer = self.outer
        around = innermost.get()
        while around is not None and around is not self:
            around = around.outer
        if around is self:  # false when the garbage collector closes a loop that ended long ago
            innermost.set(outer)
        loss = self._inner_loss if loss is None else loss
        samples = self._inner_samples if self.samples is None else self.samples
        tokens = self._inner_tokens if self.tokens is None else self.tokens
        if outer is None:
            local.thread.steps += 1
            if outcome is None and (readers.latest_device or isinstance(loss, Pending)):
                runs.current.device_steps.end_step(loss, runs.emit)
            runs.emit.step_end(perf_counter(), loss, samples, tokens, outcome, self.count)
            if runs.current.profiling is not None:
                runs.current.profiling.step_ended(self.count, in_update=False)
            if runs.current.raising and outcome is None:
                runs.stop_if_nonfinite(loss)
        elif outcome is None:
            outer._inner_loss = add(outer._inner_loss, loss)
            outer._inner_samples = add(outer._inner_samples, samples)
            outer._inner_tokens = add(outer._inner_tokens, tokens)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Steps that begin inside the block are not reported."""
    outer = innermost.get()
    innermost.set(OpenStep())
    try:
        yield
    finally:
        innermost.set(outer)


def forget_open_steps() -> None:
    """Call when a run ends, so that the next run's steps don't count as nested in a step that was left open."""
    step = innermost.get()
    while step is not None:
        step.ended, step = True, step.outer
