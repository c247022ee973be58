"""When runs begin and end, and the background thread that does their work.

There is always a run collecting facts. It stays silent until a first step activates it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from math import isfinite
from time import perf_counter
from typing import TYPE_CHECKING

from otel_train._internal import readers
from otel_train._internal.compat import grpc_forks
from otel_train._internal.core.facts import OUT_OF_MEMORY
from otel_train._internal.core.pending import Value
from otel_train._internal.host import endings, notebook, process_group
from otel_train._internal.host.endings import Ending
from otel_train._internal.host.loop_site import LoopSite
from otel_train._internal.runtime import watching
from otel_train._internal.runtime.errors import NonFiniteError
from otel_train._internal.runtime.exiting import Exiting
from otel_train._internal.runtime.intake import MAX_QUEUED, Intake
from otel_train._internal.runtime.options import Providers, RunOptions
from otel_train._internal.runtime.threads import ThreadState, local
from otel_train._internal.schema.settings import Settings, sdk_disabled
from otel_train._internal.util import background, diagnostics, own_time

if TYPE_CHECKING:
    from otel_train._internal.profiling.director import Director
    from otel_train._internal.runtime.reporting import Reporting

TICK_SECONDS = 0.5
MAX_INFERRED_RUNS = 50
_CONTEXT_TRIES = 64
_DEVICE_WAIT_SECONDS = 1.0
_DEVICE_WAIT_WHEN_KILLED = 0.2


class Session(Intake):
    def __init__(self) -> None:
        super().__init__()
        self.runs = 0
        self.providers: Providers = (None, None, None)  # an instrumentor's, for runs with none of their own
        self._in_notebook = False
        self._exiting = Exiting(self._close_for_good, self._deliver)
        self._reset()
        diagnostics.strict = self.settings().strict
        if self.enabled:
            self._exiting.install()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        self.watch_notebook()

    def _reset(self) -> None:
        super()._reset()
        self._has_worker = False
        self._wait_left, self._launched = 0.0, False
        self._exit_deadline: float | None = None
        self.unseen_steps: str | None = None  # what to add to the script, said at the end if no run has begun
        self._context_tries = 0
        self._wants_site = False
        self._expecting = False  # the script has made an optimizer, so a first step may hang or run out of memory
        self._last_out_of_memory: tuple[str, int] | None = None
        self._next_run(perf_counter())

    def _next_run(self, start: float) -> None:
        self._begin_run(start)
        self.options: RunOptions | None = None
        self.reporting: Reporting | None = None
        self.active_run: int | None = None  # which of this process's runs, from 1
        self.training_thread.must_check_in = True
        self.raising = False  # hooks must call `stop_if_nonfinite`
        self.watches_values = False
        self.profiling: Director | None = None  # hooks must tell it of each step
        if self._expecting:
            self._configure()

    def settings(self) -> Settings:
        """As a run would have them that began now."""
        return (self.options or RunOptions()).all_settings()[0]

    def _configure(self) -> list[str]:
        settings, complaints = (self.options or RunOptions()).all_settings()
        diagnostics.strict = settings.strict
        self._run.configure(settings)
        self.raising = settings.on_nonfinite == "raise"
        self.watches_values = bool(settings.watch)
        return complaints

    def watch_notebook(self) -> None:
        if self.enabled and not self._in_notebook:
            self._in_notebook = notebook.watch_cells(self._cell_began, self._cell_ended)

    def check_in(self, thread: ThreadState, training: bool = False) -> None:
        """The rare work that only the training thread can do. `training` says that a step is under way."""
        if not self.enabled or thread.ignored:
            thread.buffer_facts()
            return
        if training and (thread is not self.training_thread or self.reporting is None):
            with self._guarded() as free:
                if free:
                    self._activate(thread)
        if thread is not self.training_thread:
            return
        if len(self._queue) > MAX_QUEUED:
            self._fold()
        if (reporting := self.reporting) is not None:
            if training and self._wants_site:
                self._wants_site, thread.site = False, LoopSite()
            self._context_tries -= 1
            thread.must_check_in = (not reporting.make_current() and self._context_tries > 0) or self._wants_site

    def expect_training(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and not self._expecting and not process_group.is_loader_worker():
                self._expecting = True
                self._configure()
                self._start_worker()

    def stop_if_nonfinite(self, latest: Value | None) -> None:
        """Raises for the value just stated, or for an earlier one that has only now come from the device."""
        if (
            type(latest) is float and isfinite(latest) and not self._run.numerics.unraised
        ) or local.thread is not self.training_thread:
            return
        message = None
        with self._guarded() as free:
            if free:
                self._take_facts()
                if (found := self._run.nonfinite_to_raise(perf_counter(), NonFiniteError.__name__)) is not None:
                    self._activate(self.training_thread)
                    message = self.reporting and self.reporting.in_words(found)
        if message:
            raise NonFiniteError(message)

    def out_of_memory(self, message: str) -> None:
        with self._guarded() as free:
            # One error passes through many wrappers.
            new = self._last_out_of_memory != (key := (message, self.training_thread.steps))
            if free and new and (self.reporting is not None or self._expecting):
                self._last_out_of_memory = key
                self._queue.append((OUT_OF_MEMORY, perf_counter(), message, readers.allocator_figures()))
                self._activate(self.training_thread)

    def run_is_inferred(self) -> bool:
        """Whether a run is going on that the script has no say in just now, so that hooks may end it."""
        if self.reporting is None or self.options is not None:
            return False
        self._fold()
        return not self._run.inside_declared_scope

    def split(self) -> bool:
        """End an inferred run, since another model is about to train. False once there have been too many."""
        if self.runs >= MAX_INFERRED_RUNS:
            diagnostics.warn_once(
                f"after {MAX_INFERRED_RUNS} runs, new models join the last one; mark runs with init()"
            )
            return False
        self.finish(wait=False)
        return True

    def train_on_this_thread(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None:
                self._hand_over(local.thread)

    def interrupt(self, cause: str) -> None:
        """For any thread that knows the process is about to be killed."""
        if self._close(Ending("interrupted", cause), device_wait=None, for_good=True):
            self.enabled = False
            self._deliver()

    def begin(self, options: RunOptions) -> None:
        self.finish()
        with self._guarded() as free:
            if free:
                if self.runs:
                    self._queue.clear()
                    self._next_run(perf_counter())
                self.options, self._expecting = options, True
                self._configure()

    def finish(self, error: BaseException | None = None, wait: bool = True) -> None:
        if self._close(endings.ending_by(error), _DEVICE_WAIT_SECONDS) and wait:
            from otel_train._internal.runtime.reporting import wait_for_flush

            began = perf_counter()
            wait_for_flush(self._wait_left)
            self._wait_left -= perf_counter() - began

    def _hand_over(self, thread: ThreadState) -> None:
        if thread is not self.training_thread:
            self.training_thread.buffer_facts()
            self.training_thread = thread
            thread.send_to(self._queue)

    def _activate(self, thread: ThreadState) -> None:
        self._hand_over(thread)
        if self.reporting is not None:
            return
        # The script may have set the variable since we were imported.
        if sdk_disabled(os.environ) or process_group.is_loader_worker():
            self.enabled = False
            return
        from otel_train._internal.runtime.reporting import Reporting

        for complaint in self._configure():
            diagnostics.warn_once(complaint)
        self._take_facts()
        self.runs += 1
        self._context_tries, self._wants_site = _CONTEXT_TRIES, True
        options = self.options or RunOptions()
        if not any(options.providers):
            options = dataclasses.replace(options, providers=self.providers)
        reporting = Reporting(self._run, options, self.runs, perf_counter(), self._span)
        self._start_worker()
        self._exiting.run_began(self._run.tally.settings.exit_timeout)
        self._exiting.signals.watch()
        self._run.watchdog.excuse(perf_counter())
        self.reporting, self.active_run = reporting, self.runs
        if (settings := self._run.tally.settings).profile or options.profiler is not None:
            from otel_train._internal.runtime.profiles import director_of

            self.profiling = director_of(self, reporting, settings, options.profiler, self._exiting.signals)
        self.watch_notebook()

    def _start_worker(self) -> None:
        if not self._has_worker:
            self._has_worker = True
            background.start(self._work, "otel-train")
            endings.at_child_exit(self._exiting.at_exit)

    def _close(self, ending: Ending, device_wait: float | None, for_good: bool = False) -> bool:
        """With no `device_wait`, the device is not touched."""
        if self.profiling is not None:
            self.profiling.close()
        if ending.out_of_memory:
            self.out_of_memory(ending.out_of_memory)
        with self._guarded() as free:
            reporting = self.reporting
            if reporting is None or not free:
                if self.unseen_steps and not self.runs:
                    diagnostics.warn_once(f"no steps were seen: {self.unseen_steps}")
                self.options = None
                return False
            began = perf_counter()
            if device_wait is not None:
                readers.catch_up(min(device_wait, reporting.wait_left / 2))
            now = perf_counter()
            self._take_facts()
            run, self._expecting = self._run, False
            self._next_run(now)
            run.finish(now, ending.state, ending.error)
            self._exiting.settle_state(run, ending, now)
            reporting.close(now, ending.exit_code, for_good)
            self._wait_left = reporting.wait_left - (perf_counter() - began)
            return True
        return False

    def _close_for_good(self, ending: Ending) -> None:
        killed = self._exiting.fatal_signal is not None
        self._close(ending, _DEVICE_WAIT_WHEN_KILLED if killed else _DEVICE_WAIT_SECONDS, for_good=True)
        self.enabled = False

    def deliver_at_exit(self, timeout: float) -> None:
        """Something has been exported with no run of this process's own."""
        self._launched, self._wait_left = True, timeout * 0.9

    def _deliver(self) -> None:
        if self.runs or self._launched:
            from otel_train._internal.runtime.reporting import shut_down

            # Exit can come by two ways at once, which share the one wait.
            self._exit_deadline = self._exit_deadline or perf_counter() + self._wait_left
            shut_down(self._exit_deadline - perf_counter())

    def _work(self) -> None:
        while not self._exiting.dying.wait(TICK_SECONDS):
            with own_time.counted():
                if self.reporting is not None:
                    self._fold_gently()
                    self._tick()
                elif self._expecting:
                    self._watch_first_step()
        self._exiting.say_last_word(watching.job_has_returned(self.training_thread))

    def _tick(self) -> None:
        self.training_thread.must_check_in = self._wants_site = True
        with self._lock:
            idle = False
            with self._guarded() as free:
                if free and self.reporting is not None:
                    run, now = self._run, perf_counter()
                    self._take_facts()
                    run.tick(now)
                    watching.watch(run, self.training_thread, now)
                    self.reporting.send_records()
                    self.reporting.send_figures(perf_counter())
                    if self.profiling is not None:
                        self.profiling.schedule.look(run.tally.totals, now)
                    idle = run.watchdog.left_loop and now - run.watchdog.last_progress > run.tally.settings.idle_timeout
            if idle and self.options is None:
                self._close(Ending(), device_wait=None)

    def _watch_first_step(self) -> None:
        """Only a hang inside a hook shows that the script is training."""
        with self._guarded() as free:
            if not free or self.reporting is not None:
                return
            if not self.training_thread.inside:
                self._run.watchdog.excuse(perf_counter())
                return
            self._take_facts()
            watching.watch(self._run, self.training_thread, perf_counter())
            if self._run.watchdog.stall is not None:
                self._activate(self.training_thread)

    def _cell_began(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and self.options is None:
                self._queue.clear()
                self._next_run(perf_counter())

    def _cell_ended(self, error: BaseException | None) -> None:
        if self.options is None:
            self.finish(error, wait=False)

    def _after_fork(self) -> None:
        """The parent's run is the parent's to report. A child that trains has a run of its own."""
        grpc_forks.note_fork()
        if self.reporting is not None:
            self.reporting.detach()
        if (reporting := sys.modules.get("otel_train._internal.runtime.reporting")) is not None:
            with contextlib.suppress(AttributeError):  # another thread was still importing it
                reporting.forget_after_fork()
        process_group.note_fork()
        self._exiting.reset()
        self.runs = 0
        self._reset()
