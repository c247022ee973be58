"""The queue of facts, and the guard under which one thread at a time folds them into the run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from otel_train import diagnostics
from otel_train.core.facts import Fact
from otel_train.core.run import Run
from otel_train.session.threads import local
from otel_train.settings import sdk_disabled

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from otel_train.session.reporting import Reporting

MAX_QUEUED = 20_000  # past this the training thread does the folding itself, so memory stays bounded
_FACTS_AT_ONCE = 256  # so that their steps are sent while still in the cache
_MAX_EARLY_RECORDS = 256
_SPAN_WAIT_SECONDS = 0.5


class Intake:
    _run: Run
    reporting: Reporting | None

    def __init__(self) -> None:
        self.enabled = not sdk_disabled(os.environ)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._queue: deque[Fact] = deque()
        self._working = False
        self.owner = local.thread
        self.owner.send_to(self._queue)

    def tell(self, fact: Fact) -> None:
        """State a fact that counts whichever thread it comes from."""
        if self.enabled and not local.thread.aside:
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
                self.owner.hold_back()
                self._queue.clear()
                diagnostics.fault("telemetry", error)
            finally:
                self._working = False

    def _take_facts(self) -> None:
        queue = self._queue
        for left in range(len(queue), -1, -_FACTS_AT_ONCE):
            self._run.take([queue.popleft() for _ in range(min(left, _FACTS_AT_ONCE))])
            if self.reporting is None:
                del self._run.tally.records[:-_MAX_EARLY_RECORDS]
            else:
                self.reporting.send_records()

    def _fold(self) -> None:
        with self._guarded() as free:
            if free:
                self._take_facts()

    def _span(self) -> Span | None:
        # The caller may hold a lock, a log handler's say, that the background thread is waiting for.
        if not self._lock.acquire(timeout=_SPAN_WAIT_SECONDS):
            return None
        try:
            with self._guarded() as free:
                if free and self.reporting is not None:
                    self._take_facts()
                    return self.reporting.enclosing_span(perf_counter())
            return None
        finally:
            self._lock.release()
