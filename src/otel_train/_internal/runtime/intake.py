"""The queue of facts, and the guard under which one thread at a time folds them into the run."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from time import perf_counter, sleep
from typing import TYPE_CHECKING

from otel_train._internal.runtime.threads import local
from otel_train._internal.schema.settings import Settings, sdk_disabled
from otel_train._internal.util import background, diagnostics, own_time

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from otel_train._internal.core.facts import Fact
    from otel_train._internal.core.run import Run
    from otel_train._internal.runtime.reporting import Reporting

MAX_QUEUED = 20_000  # past this the training thread does the folding itself, so memory stays bounded
_FACTS_AT_ONCE = 256  # so that their steps are sent while still in the cache
_MAX_EARLY_RECORDS = 256
_WAIT_SECONDS = 0.5
_REST_SECONDS = 0.004


class Intake:
    reporting: Reporting | None

    def __init__(self) -> None:
        self.enabled = not sdk_disabled(os.environ)

    def _reset(self) -> None:
        self._lock = background.lock()
        self._queue: deque[Fact] = deque()
        self._working = False
        self.training_thread = local.thread
        self.training_thread.send_to(self._queue)

    def _begin_run(self, start: float) -> None:
        self._run_start = start
        self._made_run: Run | None = None

    @property
    def _run(self) -> Run:
        """Made on first use, so that a process that never trains does not import the core."""
        if self._made_run is None:
            from otel_train._internal.core.run import Run

            self._made_run = Run(self._run_start, Settings())
        return self._made_run

    def tell(self, fact: Fact) -> None:
        """State a fact that counts whichever thread it comes from."""
        if self.enabled and not local.thread.ignored:
            self._queue.append(fact)
            if len(self._queue) > MAX_QUEUED:
                self._fold()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[bool]:
        """Holds the core. Gives False where it can't be used: we are off, or this call interrupted another."""
        with self._lock:
            if self._working or not self.enabled:
                yield False
                return
            self._working = True
            try:
                yield True
            except Exception as error:
                self.enabled = False
                self.training_thread.buffer_facts()
                self._queue.clear()
                diagnostics.fault("telemetry", error)
            finally:
                self._working = False

    def _take_facts(self, at_most: int | None = None) -> None:
        queue = self._queue
        for left in range(min(len(queue), at_most or len(queue)), -1, -_FACTS_AT_ONCE):
            self._run.take([queue.popleft() for _ in range(min(left, _FACTS_AT_ONCE))])
            if self.reporting is None:
                del self._run.tally.finished[:-_MAX_EARLY_RECORDS]
            else:
                self.reporting.send_records()

    def _fold(self) -> None:
        with self._guarded() as free, own_time.counted():
            if free:
                self._take_facts()

    def _fold_gently(self) -> None:
        """Most of the queue, with rests: a thread that keeps the interpreter busy delays a step by 5 ms or more."""
        for _ in range(len(self._queue) // _FACTS_AT_ONCE):
            with self._guarded() as free:
                if not free or len(self._queue) < _FACTS_AT_ONCE:
                    return
                self._take_facts(_FACTS_AT_ONCE - 1)
            sleep(_REST_SECONDS)

    @contextlib.contextmanager
    def caught_up(self, reporting: Reporting | None) -> Iterator[Run | None]:
        """That run with every fact taken, for the training thread. None if it is over, or can't be had promptly."""
        # The caller may hold a lock, a log handler's say, that the background thread is waiting for.
        if not self._lock.acquire(timeout=_WAIT_SECONDS):
            yield None
            return
        try:
            usable = False
            with self._guarded() as free:
                if free and reporting is not None and reporting is self.reporting:
                    self._take_facts()
                    usable = True
            with self._guarded() as free:
                yield self._run if usable and free else None
        finally:
            self._lock.release()

    def _span(self) -> Span | None:
        with self.caught_up(reporting := self.reporting) as run:
            return reporting.enclosing_span(perf_counter()) if run and reporting else None
        return None
