"""The queue of facts, and the lock under which one thread at a time gives them to the core."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter, sleep
from typing import TYPE_CHECKING

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.runtime.outbox import Outbox
from otel_train._internal.runtime.threads import ThreadState, local
from otel_train._internal.schema.settings import Settings, sdk_disabled
from otel_train._internal.util import background, diagnostics, own_time

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from otel_train._internal.core.run import Run
    from otel_train._internal.runtime.reporting import Reporting

MAX_QUEUED = 20_000  # past this the training thread empties the queue itself, so memory stays bounded
_FACTS_AT_ONCE = 256  # so that their steps are sent while still in the cache
_MAX_EARLY_INTERVALS = 256
_WAIT_SECONDS = 0.5
_REST_SECONDS = 0.004


class Intake:
    reporting: Reporting | None

    def __init__(self) -> None:
        self.enabled = not sdk_disabled(os.environ)
        self.emit = Emitter(self._put)

    def _reset(self) -> None:
        self._lock = background.lock()
        self._queue: deque[Fact] = deque()
        self._outbox = Outbox()
        self._working = False
        self._abandoned: Reporting | None = None  # after an error of ours. It is still to be told how the process ends
        self.training_thread = local.thread
        self.training_thread.native_id = threading.get_native_id()  # a fork changes it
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

    def _hand_over(self, thread: ThreadState) -> None:
        if thread is not self.training_thread:
            self.training_thread.buffer_facts()
            self.training_thread = thread
            thread.send_to(self._queue)

    def _put(self, fact: Fact) -> None:
        if self.enabled and not local.thread.ignored:
            self._queue.append(fact)
            if len(self._queue) > MAX_QUEUED:
                self._empty_queue()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[bool]:
        """Takes the core's lock. Yields False if telemetry is off, or if a signal handler has re-entered us."""
        with self._lock:
            if self._working or not self.enabled:
                yield False
                return
            self._working = True
            try:
                yield True
            except Exception as error:
                self._give_up(error)
            finally:
                self._working = False

    def _give_up(self, error: Exception) -> None:
        self.enabled, self._abandoned = False, self.reporting or self._abandoned
        self.training_thread.buffer_facts()
        self._queue.clear()
        if self._abandoned is not None and self._abandoned.record is not None:
            self._abandoned.record.cut()
        diagnostics.fault("telemetry", error)

    def _take_facts(self, at_most: int | None = None) -> None:
        queue = self._queue
        for left in range(min(len(queue), at_most or len(queue)), -1, -_FACTS_AT_ONCE):
            self._run.take([queue.popleft() for _ in range(min(left, _FACTS_AT_ONCE))])
            if self.reporting is None:
                del self._run.tally.finished[:-_MAX_EARLY_INTERVALS]
            else:
                self.reporting.post_intervals()

    def _empty_queue(self) -> None:
        with own_time.counted():
            with self._guarded() as free:
                if free:
                    self._take_facts()
            if free:
                self._outbox.send()

    def _take_most_facts(self) -> None:
        """With sleeps between batches: a thread that holds the GIL delays a step by 5 ms or more."""
        for _ in range(len(self._queue) // _FACTS_AT_ONCE):
            with self._guarded() as free:
                if not free or len(self._queue) < _FACTS_AT_ONCE:
                    return
                self._take_facts(_FACTS_AT_ONCE - 1)
            self._outbox.send()
            sleep(_REST_SECONDS)

    @contextlib.contextmanager
    def caught_up(self, reporting: Reporting | None) -> Iterator[Run | None]:
        """Locks the run and takes every queued fact. Yields None if the run is over or the lock is busy."""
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

    def _enclosing_span(self) -> Span | None:
        """The parent for a span that the script begins now."""
        interval, earlier_updates = None, 0
        with self._outbox.held(_WAIT_SECONDS) as free:
            if not free:
                return None
            with self.caught_up(reporting := self.reporting) as run:
                if run is None or reporting is None:
                    return None
                # Later updates may hold the end of this interval.
                interval, earlier_updates = run.innermost(perf_counter()), len(self._outbox.waiting)
            self._outbox.write(earlier_updates)
            return reporting.enclosing_span(interval)
