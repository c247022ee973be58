"""When runs begin and end. `RunControl` describes the methods that hooks call, and `ticks.py` keeps watch.

There is always a run collecting facts. It stays silent until a first step activates it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from math import isfinite
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.pending import Value
from otel_train._internal.host import stacks
from otel_train._internal.host.endings import Ending, ending_by
from otel_train._internal.host.job import process_group
from otel_train._internal.host.loop_site import LoopSite
from otel_train._internal.readers.device_steps import DeviceSteps
from otel_train._internal.runtime.errors import NonFiniteError
from otel_train._internal.runtime.flushing import EXPORT_SHARE, Flushing
from otel_train._internal.runtime.intake import MAX_QUEUED, Intake
from otel_train._internal.runtime.options import Providers, RunOptions
from otel_train._internal.runtime.slow_start import SlowStart
from otel_train._internal.runtime.threads import ThreadState, local
from otel_train._internal.schema.settings import Settings, sdk_disabled
from otel_train._internal.util import diagnostics
from otel_train._internal.util.rate_limit import RateLimit

if TYPE_CHECKING:
    from otel_train._internal.core.facts import Script
    from otel_train._internal.core.run import Run
    from otel_train._internal.host.job.identity import Assignment, Identity, SharedIds, Start
    from otel_train._internal.profiling.director import Director
    from otel_train._internal.runtime.reporting import Reporting
    from otel_train._internal.runtime.watching import Watcher

# A sweep's trials each get a run, but not every pass of a loop that makes a new model each time.
INFERRED_RUNS, INFERRED_RUNS_PER_SECOND = 1000, 1.0
_CONTEXT_TRIES = 64
_DEVICE_WAIT_SECONDS = 1.0
_DEVICE_WAIT_WHEN_KILLED = 0.2


class RunListener(Protocol):
    def watch_start(self) -> None: ...
    def training_expected(self) -> None: ...
    def run_activated(self, run: Run, reporting: Reporting) -> None: ...
    def run_finished(self, run: Run, ending: Ending, now: float) -> None: ...
    def run_delivered(self) -> None: ...


class Runs(Intake):
    def __init__(self, listener: RunListener) -> None:
        super().__init__()
        self.providers: Providers = (None, None, None)
        self.assignment: Assignment | None = None
        self.times_peer_waits = False
        self.weights_are_finite: Callable[[int], bool | None] | None = None
        self.describe_script: Callable[[], tuple[Script, Callable[[Emitter], None] | None]] | None = None
        self._listener = listener
        self.flushing = Flushing()
        self._reset()

    def _reset(self) -> None:
        super()._reset()
        self.started = 0
        self._splits = RateLimit(INFERRED_RUNS, INFERRED_RUNS_PER_SECOND)
        self.unseen_steps: str | None = None
        self.before_end: Callable[[], None] | None = None
        self._shared_ids: SharedIds = {}
        self._context_tries = 0
        self._wants_site = self._expecting = False
        self._last_out_of_memory: tuple[str, int] | None = None
        self._next_run(perf_counter())

    def _next_run(self, start: float) -> None:
        self._begin_run(start)
        self.options: RunOptions | None = None
        self.reporting: Reporting | None = None
        self.active_run: int | None = None
        self.rank: int | None = None
        self.profiling: Director | None = None
        self.before_update: Callable[[Emitter], None] | None = None
        self.device_steps = DeviceSteps()
        self._start = SlowStart()
        self._made_watcher: Watcher | None = None
        self._exit_in_loop_at: int | None = None  # the thread's steps when `sys.exit` was called from its loop
        self.raising = False
        self.training_thread.must_check_in = True
        if self._expecting:
            self._configure()

    @property
    def _watcher(self) -> Watcher:
        if self._made_watcher is None:
            from otel_train._internal.runtime.watching import Watcher

            self._made_watcher = Watcher(self._run)
        return self._made_watcher

    def settings(self) -> Settings:
        return (self.options or RunOptions()).all_settings()[0]

    def check_in(self, thread: ThreadState, training: bool = False) -> None:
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
            self._empty_queue()
        if (reporting := self.reporting) is not None:
            if training and self._wants_site:
                self._wants_site, thread.site = False, LoopSite()
            self._context_tries -= 1
            thread.must_check_in = (not reporting.make_current() and self._context_tries > 0) or self._wants_site

    def expect_training(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and not process_group.is_loader_worker():
                if not self._expecting:
                    self._expecting = True
                    self._configure()
                self._watch_start(is_training=True)

    def expect_peers(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and not self._start.in_group and not process_group.is_loader_worker():
                self._configure()
                self._watch_start(is_training=False)

    def train_on_this_thread(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None:
                self._hand_over(local.thread)

    def stop_if_nonfinite(self, latest: Value | None) -> None:
        fine = type(latest) is float and isfinite(latest) and not self._run.numerics.unraised
        if fine or local.thread is not self.training_thread:
            return
        found = None
        with self._guarded() as free:
            if free:
                self._take_facts()
                if (found := self._run.nonfinite_to_raise(perf_counter(), NonFiniteError.__name__)) is not None:
                    self._activate(self.training_thread)
        if found is not None and self.rank is not None:
            from otel_train._internal.sinks.good_checkpoints import find_last_good

            find_last_good(found)
            raise NonFiniteError(found.describe(self.rank))

    def out_of_memory(self, message: str) -> None:
        with self._guarded() as free:
            # One error passes through many wrappers.
            new = self._last_out_of_memory != (key := (message, self.training_thread.steps))
            if free and new and (self.reporting is not None or self._expecting):
                self._last_out_of_memory = key
                Emitter(self._queue.append).out_of_memory(perf_counter(), message, self.device_steps.memory())
                self._activate(self.training_thread)

    def is_inferred(self) -> bool:
        if self.reporting is None or self.options is not None:
            return False
        with self._guarded() as free:
            if free:
                self._take_facts()
        return not self._run.inside_declared_scope

    def split(self) -> bool:
        if not self._splits.take(perf_counter()):
            diagnostics.warn_once(
                f"after {self.started:,} short runs, new models join the last one; mark runs with init()", "splits"
            )
            return False
        self.finish(wait=False)
        return True

    def begin(self, options: RunOptions) -> None:
        self.unseen_steps = None
        self.finish()
        with self._guarded() as free:
            if free:
                if self.started:
                    self._queue.clear()
                    self._next_run(perf_counter())
                self.options, self._expecting = options, True
                self._configure()
                self._watch_start(is_training=True)

    def finish(self, error: BaseException | None = None, wait: bool = True) -> None:
        if self._close(ending_by(error), _DEVICE_WAIT_SECONDS) and wait:
            self.flushing.wait()
        self._listener.run_delivered()

    def interrupt(self, cause: str) -> None:
        if self._close(Ending("interrupted", cause), device_wait=None, process_exits=True):
            self.enabled = False
            self.flushing.shut_down()

    @contextlib.contextmanager
    def launch_span(self, name: str) -> Iterator[dict[str, str]]:
        from otel_train._internal.sinks.otel.launch import launch_span

        tracer, wait = self.flushing.exports.adopt(self._given_providers()).tracer, self.settings().exit_timeout
        try:
            with launch_span(tracer, name) as variables:
                yield variables
        finally:
            if tracer is not None:
                self.flushing.expect(wait)

    # The session calls those below.

    def exit_called(self) -> None:
        thread = self.training_thread
        in_loop = thread is local.thread and thread.site and thread.site.leads_back(stacks.frames_of(thread.ident))
        self._exit_in_loop_at = thread.steps if in_loop else None

    def record_failed_start(self, ending: Ending) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and self._start.is_watched:
                self._take_facts()
                if self._start.counts_as_a_run(self._run, ending.state):
                    self._activate(self.training_thread, has_ended=True)

    def cell_began(self) -> None:
        with self._guarded() as free:
            if free and self.reporting is None and self.options is None:
                self._give_up_start()
                self._queue.clear()
                self._next_run(perf_counter())

    def cell_ended(self, error: BaseException | None) -> None:
        if self.options is None:
            self.finish(error, wait=False)

    def close_at_exit(self, ending: Ending, killed: bool) -> None:
        self._close(ending, _DEVICE_WAIT_WHEN_KILLED if killed else _DEVICE_WAIT_SECONDS, process_exits=True)
        self.enabled = False

    def forget_after_fork(self) -> None:
        if self.reporting is not None:
            self.reporting.leave_context()
        self.flushing.forget_after_fork()
        self._reset()

    def _configure(self) -> list[str]:
        settings, warnings = (self.options or RunOptions()).all_settings()
        diagnostics.strict = settings.strict
        self._run.configure(settings)
        self.raising = settings.on_nonfinite == "raise"
        return warnings

    def _given_providers(self) -> Providers:
        return self.options.providers if self.options and any(self.options.providers) else self.providers

    def _activate(self, thread: ThreadState, has_ended: bool = False) -> None:
        self._hand_over(thread)
        if self.reporting is not None:
            return
        # The script may have set the variable since we were imported.
        if sdk_disabled(os.environ) or process_group.is_loader_worker():
            self.enabled = False
            return
        from otel_train._internal.runtime.reporting import Reporting

        for warning in self._configure():
            diagnostics.warn_once(warning)
        self._take_facts()
        self._context_tries, self._wants_site = _CONTEXT_TRIES, True
        run, now, identity = self._run, perf_counter(), self._identify("failed" if has_ended else "done")
        self.started += 1
        self._start.withdraw(identity)
        (self.options or RunOptions()).apply_to(run)
        if self.describe_script is not None and run.tally.settings.capture_config:
            try:
                run.script, self.before_update = self.describe_script()
            except Exception as error:
                diagnostics.fault("noting the script's options", error)
        reporting = Reporting(run, identity, self._outbox, now)
        reporting.open_sinks(self.flushing.exports, self._given_providers(), self._enclosing_span, now)
        self.flushing.expect(run.tally.settings.exit_timeout)
        if not has_ended:
            self._listener.run_activated(run, reporting)
            run.watchdog.restart_timer(perf_counter())
            self._made_watcher = None
            self._watcher.read_delays(thread)
        self.reporting, self.active_run, self.rank = reporting, self.started, reporting.rank

    def _identify(self, start: Start) -> Identity:
        from otel_train._internal.host.job.identity import identify, random_id

        run, options = self._run, self.options or RunOptions()
        given = options.rank, options.world_size, run.fits.trainer and run.fits.trainer.run_name, self.assignment
        self._start.own_id = own_id = self._start.own_id or random_id()
        return identify(run.tally.settings, self.started + 1, *given, self._shared_ids, own_id, start)

    def _watch_start(self, is_training: bool) -> None:
        """After a process's first run, only `init` says that another is coming."""
        start, watched = self._start, not self.started or self.options is not None
        if is_training and not start.has_own_sign:
            self._listener.training_expected()
        elif not is_training:
            self._listener.watch_start()
        if watched and local.thread is self.training_thread:
            start.has_own_sign, start.in_group = start.has_own_sign or is_training, start.in_group or not is_training
            self.emit.alive(perf_counter())

    def _give_up_start(self) -> None:
        self._start.withdraw(None)
        self._start = SlowStart(in_group=self._start.in_group)

    def _close(self, ending: Ending, device_wait: float | None, process_exits: bool = False) -> bool:
        deadline = self._end_run(ending, device_wait, process_exits)
        if not self.enabled and (abandoned := self._abandoned) is not None:
            self._abandoned = None
            abandoned.post_end_alone(perf_counter(), ending, process_exits)
        self._outbox.send()  # also where another thread has just ended the run
        if deadline is not None:
            self.flushing.limit_to(deadline)
        return deadline is not None

    def _end_run(self, ending: Ending, device_wait: float | None, process_exits: bool) -> float | None:
        """Returns the deadline for the flush, or None with no active run. No `device_wait`: no device is touched."""
        if self.profiling is not None:
            self.profiling.close()
        if self.before_end is not None:
            self.before_end()
        if ending.out_of_memory:
            self.out_of_memory(ending.out_of_memory)
        self.record_failed_start(ending)
        with self._guarded() as free:
            reporting = self.reporting
            if reporting is None or not free:
                if self.unseen_steps and not self.started:
                    diagnostics.warn_once(f"no steps were seen: {self.unseen_steps}")
                self.options = None
                if free:
                    self._give_up_start()
                return None
            run, began = self._run, perf_counter()
            wait = run.tally.settings.exit_timeout * EXPORT_SHARE
            if device_wait is not None:
                self.device_steps.catch_up(min(device_wait, wait / 2))
            now, thread = perf_counter(), self.training_thread
            self._watcher.read_delays(thread)
            self._watcher.apply_readings(now)
            self._take_facts()
            run.exited_in_loop = ending.by_exit and self._exit_in_loop_at == thread.steps
            ending = ending._replace(phase=thread.phase_of_error(ending.raised) or ending.phase)
            self._expecting, self._abandoned = False, reporting  # in case what follows fails
            self._next_run(now)
            run.finish(now, ending.state, ending.error)
            self._listener.run_finished(run, ending, now)
            reporting.post_end(now, ending, process_exits)
            self._abandoned = None
            return began + wait
        return None
