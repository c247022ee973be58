"""When runs begin and end, and the background thread that does their work.

There is always a run collecting facts. It stays silent until a first step activates it.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter, sleep
from typing import TYPE_CHECKING

from otel_train import diagnostics, readings
from otel_train.core.facts import Fact
from otel_train.core.run import Run
from otel_train.process import endings, grpc_forks, notebook
from otel_train.session.options import Providers, RunOptions
from otel_train.session.threads import ThreadState, local
from otel_train.settings import Settings, sdk_disabled

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from otel_train.session.reporting import Reporting

TICK_SECONDS = 0.5
_MAX_QUEUED = 20_000  # past this the training thread does the folding itself, so memory stays bounded
_FACTS_AT_ONCE = 256  # so that their steps are sent while still in the cache
_MAX_EARLY_RECORDS = 256
_CONTEXT_TRIES = 64
_SPAN_WAIT_SECONDS = 0.5
_DEVICE_WAIT_SECONDS = 1.0


class Session:
    def __init__(self) -> None:
        self.enabled = not sdk_disabled(os.environ)
        self.runs = 0
        self.providers: Providers = (None, None, None)  # an instrumentor's, for runs with none of their own
        self._in_notebook = False
        self._reset()
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        self.watch_notebook()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._queue: deque[Fact] = deque()
        self._working = False
        self._worker: threading.Thread | None = None
        self._wait_left = 0.0
        self._context_tries = 0
        self._earlier_error = endings.uncaught_error()
        self.owner = local.thread
        self.owner.attention = True
        self.owner.send_to(self._queue)
        self._next_run(perf_counter())

    def _next_run(self, start: float) -> None:
        self._run = Run(start, Settings())
        self.options: RunOptions | None = None
        self.reporting: Reporting | None = None
        self.active_run: int | None = None  # which of this process's runs, from 1
        self.owner.attention = True

    def watch_notebook(self) -> None:
        if self.enabled and not self._in_notebook:
            self._in_notebook = notebook.watch_cells(self._cell_began, self._cell_ended)

    def tell(self, fact: Fact) -> None:
        """State a fact that counts whichever thread it comes from."""
        if self.enabled:
            self._queue.append(fact)
            if len(self._queue) > _MAX_QUEUED:
                self._fold()

    def attend(self, thread: ThreadState, training: bool = False) -> None:
        """The rare work that only the training thread can do. `training` says that a step is under way."""
        if not self.enabled:
            thread.hold_back()
            return
        if training and (thread is not self.owner or self.reporting is None):
            with self._guarded() as free:
                if free:
                    self._activate(thread)
        if thread is not self.owner:
            return
        if len(self._queue) > _MAX_QUEUED:
            self._fold()
        if (reporting := self.reporting) is not None:
            self._context_tries -= 1
            thread.attention = not reporting.make_current() and self._context_tries > 0

    def run_is_inferred(self) -> bool:
        """Whether a run is going on that the script has no say in just now, so that hooks may end it."""
        if self.reporting is None or self.options is not None:
            return False
        self._fold()
        return not self._run.inside_declared_scope

    def begin(self, options: RunOptions) -> None:
        self.finish()
        with self._guarded() as free:
            if free:
                if self.runs:
                    self._queue.clear()
                    self._next_run(perf_counter())
                self.options = options

    def finish(self, error: BaseException | None = None, wait: bool = True) -> None:
        if self._close(error):
            from otel_train.session.reporting import flush

            began = perf_counter()
            flush(self._wait_left if wait else 0.0)
            self._wait_left -= perf_counter() - began

    def _activate(self, thread: ThreadState) -> None:
        if thread is not self.owner:
            self.owner.hold_back()
            self.owner = thread
            thread.send_to(self._queue)
        if self.reporting is not None:
            return
        if sdk_disabled(os.environ):  # the script has set it since we were imported
            self.enabled = False
            return
        from otel_train.session.reporting import Reporting

        self._take_facts()
        self.runs += 1
        self._context_tries = _CONTEXT_TRIES
        self._earlier_error = endings.uncaught_error()
        options = self.options or RunOptions()
        if not any(options.providers):
            options = dataclasses.replace(options, providers=self.providers)
        self.reporting = Reporting(self._run, options, self.runs, perf_counter(), self._span)
        self.active_run = self.runs
        self.watch_notebook()
        if self._worker is None:
            self._worker = threading.Thread(target=self._work, name="otel-train", daemon=True)
            self._worker.start()
            endings.at_child_exit(self._exit)

    def _close(self, error: BaseException | None) -> bool:
        with self._guarded() as free:
            reporting = self.reporting
            if reporting is None or not free:
                self.options = None
                return False
            began = perf_counter()
            readings.catch_up(min(_DEVICE_WAIT_SECONDS, reporting.wait_left / 2))
            now = perf_counter()
            self._take_facts()
            run = self._run
            self._next_run(now)
            run.finish(now, *endings.outcome(error))
            reporting.close(now)
            self._wait_left = reporting.wait_left - (perf_counter() - began)
            return True
        return False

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

    def _work(self) -> None:
        while self.enabled:
            sleep(TICK_SECONDS)
            if self.reporting is None:
                continue
            self.owner.attention = True
            with self._guarded() as free:
                if free and self.reporting is not None:
                    now = perf_counter()
                    self._take_facts()
                    self._run.tick(now)
                    self.reporting.send_records()
                    self.reporting.send_figures(perf_counter())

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

    def _cell_began(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and self.options is None:
                self._queue.clear()
                self._next_run(perf_counter())

    def _cell_ended(self, error: BaseException | None) -> None:
        if self.options is None:
            self.finish(error, wait=False)

    def _exit(self) -> None:
        error = endings.uncaught_error()
        self._close(None if error is self._earlier_error else error)
        if self._worker is not None:
            from otel_train.session.reporting import shut_down

            self._worker = None
            shut_down(self._wait_left)

    def _after_fork(self) -> None:
        """The parent's run is the parent's to report. A child that trains has a run of its own."""
        if self.reporting is not None:
            self.reporting.detach()
        if (reporting := sys.modules.get("otel_train.session.reporting")) is not None:
            with contextlib.suppress(AttributeError):  # another thread was still importing it
                reporting.forget_after_fork()
        grpc_forks.note_fork()
        self.runs = 0
        self._reset()
