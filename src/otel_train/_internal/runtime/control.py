"""Decides when runs begin and end, and lets one thread at a time work on the current one.

There is always a current run, collecting facts. It stays silent until a first step makes it active.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from math import isfinite
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.pending import Value
from otel_train._internal.host.endings import Ending, ending_by
from otel_train._internal.host.job import process_group
from otel_train._internal.runtime.flushing import Flushing
from otel_train._internal.runtime.live_run import LiveRun, Shared, State
from otel_train._internal.runtime.options import FromHooks, RunOptions
from otel_train._internal.runtime.queues import FACTS_AT_ONCE, MAX_FACTS
from otel_train._internal.runtime.threads import ThreadState, local
from otel_train._internal.schema.settings import HUNG_ERROR, HUNG_EXIT_CODE, Settings, sdk_disabled
from otel_train._internal.util import background, diagnostics, own_time
from otel_train._internal.util.rate_limit import RateLimit

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from otel_train._internal.core.figures.snapshot import Figures
    from otel_train._internal.core.health.anomalies import NonFinite
    from otel_train._internal.core.run import Run
    from otel_train._internal.schema.record_format import OrderToEnd

# A sweep's trials each get a run, but not every pass of a loop that makes a new model each time.
INFERRED_RUNS, INFERRED_RUNS_PER_SECOND = 1000, 1.0
_DEVICE_WAIT_SECONDS, _DEVICE_WAIT_WHEN_KILLED = 1.0, 0.2
_LOCK_WAIT_SECONDS = 0.5  # the caller may hold a lock, a log handler's say, that the background thread is waiting for
_REST_SECONDS = 0.004
_ROUNDING_SECONDS = 1.0  # by which the record's idle time may be ahead of ours
_LONGEST_EXIT_SECONDS = 15.0  # whatever another machine's clock says
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class NonFiniteError(FloatingPointError):
    """The loss or a watched value is NaN or infinite, and `on_nonfinite` is `raise`."""

    __module__ = "otel_train"


class RunListener(Protocol):
    def watch_start(self) -> None: ...
    def training_expected(self) -> None: ...
    def run_activated(self, run: LiveRun) -> None: ...
    def run_finished(self, run: Run, ending: Ending, now: float) -> None: ...
    def run_delivered(self) -> None: ...


def _locked(
    method: Callable[Concatenate[RunControl, _Arguments], _Result],
) -> Callable[Concatenate[RunControl, _Arguments], _Result | None]:
    """Runs under the core's lock. Does nothing if telemetry is off, or in a signal handler that has interrupted us."""

    def locked(control: RunControl, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        with control.shared.facts.guard.held() as free:
            try:
                return method(control, *args, **kwargs) if free and control.enabled else None
            except Exception as error:
                control.give_up(error)
                return None

    return locked


class RunControl:
    def __init__(self, listener: RunListener, first: RunControl | None = None) -> None:
        """With `first`, it is for this thread alone, which trains while that one's run goes on."""
        self._listener, self._first = listener, first or self
        self.enabled = not sdk_disabled(os.environ)
        self.emit = Emitter(self._put)  # for facts that count from any thread. Others go to `ThreadState.emit`
        self.from_hooks: FromHooks = first.from_hooks if first else FromHooks()
        self.flushing: Flushing = first.flushing if first else Flushing()
        self.beside: list[RunControl] = []  # those of such threads
        if first is None:
            self.start_afresh()
        else:
            self._start_with(first.shared.for_another_thread())

    def start_afresh(self) -> None:
        """As in a process that has had no run."""
        ThreadState.first_runs, self.beside = self, []
        self.from_hooks.unseen_steps = self.from_hooks.before_end = None
        self._start_with(Shared(self.flushing, self.from_hooks))

    def _start_with(self, shared: Shared) -> None:
        self.shared, local.thread.runs = shared, self
        self.started = 0  # the number of the latest run that has become active
        self.current = LiveRun(self.shared, perf_counter())
        self.training_thread = thread = local.thread
        thread.native_id, thread.must_check_in = threading.get_native_id(), True  # a fork changes the id
        thread.send_to(self.shared.facts.waiting)
        self.refused_order: OrderToEnd | None = None
        self._splits = RateLimit(INFERRED_RUNS, INFERRED_RUNS_PER_SECOND)
        self._last_out_of_memory: tuple[str, int] | None = None

    # For hooks and the API.

    def settings(self) -> Settings:
        """The settings that a run would get if it began now."""
        return (self.current.options or RunOptions()).all_settings()[0]

    def check_in(self, thread: ThreadState, training: bool = False) -> None:
        """Call when `thread.must_check_in` is set. `training` says that a step is under way, which starts the run."""
        if not self.enabled or thread.ignored:
            thread.buffer_facts()
            return
        if training and (thread is not self.training_thread or self.current.number is None):
            _locked(RunControl._activate)(self, thread)
        if thread is self.training_thread:
            if len(self.shared.facts.waiting) > MAX_FACTS:
                self._empty_queue()
            self.current.note_place(thread, training)

    @_locked
    def expect_training(self) -> None:
        """The script has made an optimizer or a DDP wrapper, so from now on a hang or a failure is a training's."""
        if self.current.is_waiting and not process_group.is_loader_worker():
            if self.current.state is State.IDLE:
                self.current.expect()
            self._watch_start(is_training=True)

    @_locked
    def expect_peers(self) -> None:
        """The script is joining a process group, as an inference server may too."""
        if self.current.is_waiting and not self.current.slow_start.in_group and not process_group.is_loader_worker():
            self.current.configure()
            self._watch_start(is_training=False)

    @_locked
    def train_on_this_thread(self) -> None:
        if self.current.is_waiting:
            self._hand_over(local.thread)

    def train_apart(self, thread: ThreadState, has_rivals: bool = False) -> None:
        """This thread is about to train a model that no other thread trains. Its `runs` may be others afterwards.

        `has_rivals`: another model has an optimizer too.
        """
        if not self.training_thread.is_alive() and self.is_inferred():
            self.split()
        self._train_apart(thread, has_rivals)

    @_locked
    def _train_apart(self, thread: ThreadState, has_rivals: bool) -> None:
        run, other = self.current, self.training_thread
        if other is not thread and not run.is_claimed and has_rivals:  # both may be in their first steps
            run.take_facts()
            run.is_claimed = bool(other.inside) or run.core.steps.under_way
        if other is thread or not (run.is_claimed and other.is_alive()):
            run.is_claimed = True
            self._hand_over(thread)
        elif run.options is None and self._first._splits.take(perf_counter()):
            beside = RunControl(self._listener, self._first)
            beside.current.is_claimed, self._first.beside = True, [*self._first.beside, beside]

    @property
    def has_company(self) -> bool:
        return bool(self._first.beside)

    def stop_if_nonfinite(self, latest: Value | None) -> None:
        """Raises for the value just emitted, or for an earlier one that has only now come from the device."""
        run = self.current
        fine = type(latest) is float and isfinite(latest) and not run.core.numerics.unraised
        if not fine and local.thread is self.training_thread and (found := self._nonfinite()) and run.reporting:
            found.look_for_last_good()
            raise NonFiniteError(found.describe(run.reporting.rank))

    @_locked
    def out_of_memory(self, message: str) -> None:
        key = message, self.training_thread.steps  # one error passes through many wrappers
        if key != self._last_out_of_memory and self.current.state is not State.IDLE:
            self._last_out_of_memory, memory = key, self.current.device_steps.memory()
            parts = self.from_hooks.memory_parts()
            Emitter(self.shared.facts.waiting.append).out_of_memory(perf_counter(), message, memory, parts)
            self._activate(self.training_thread)

    def is_inferred(self) -> bool:
        """Whether a run is going on that hooks may end: one not begun by `init`, and outside any marked scope."""
        if (run := self.current).state is not State.ACTIVE or run.options is not None:
            return False
        self._take_facts()
        return not run.core.inside_declared_scope

    def split(self) -> bool:
        """End an inferred run, since another model is about to train. False once they have come too thick."""
        if not self._splits.take(perf_counter()):
            diagnostics.warn_once(
                f"after {self.started:,} short runs, new models join the last one; mark runs with init()", "splits"
            )
            return False
        self.finish(wait=False)
        self.current.is_claimed = True
        return True

    def begin(self, options: RunOptions) -> None:
        self.from_hooks.unseen_steps = None
        self.finish()
        self._begin(options)

    def finish(self, error: BaseException | None = None, wait: bool = True) -> None:
        """End the run. With `wait`, also wait for its telemetry to be flushed."""
        for other in self.beside if wait and background.on_main_thread() else ():
            other.finish(wait=False)
        if self._close(ending_by(error), _DEVICE_WAIT_SECONDS) and wait:
            self.flushing.wait()
        self._listener.run_delivered()

    def interrupt(self, cause: str) -> None:
        """End the run as interrupted and flush, from any thread. The process is about to be killed."""
        for other in self.beside:
            other._close(Ending("interrupted", cause), device_wait=None)
        if self._close(Ending("interrupted", cause), device_wait=None, process_exits=True):
            self.enabled = False
            self.flushing.shut_down()

    @contextlib.contextmanager
    def launch_span(self, name: str) -> Iterator[dict[str, str]]:
        """For a driver that trains nothing itself. Gives the variables that make it the parent of a worker's run."""
        from otel_train._internal.sinks.otel.context import launch_span

        tracer, wait = self.flushing.exports.adopt(self.current.providers).tracer, self.settings().exit_timeout
        try:
            with launch_span(tracer, name) as variables:
                yield variables
        finally:
            if tracer is not None:
                self.flushing.expect(wait)

    # For whatever reads the current run from outside: an export, a profile, or a span of the script's own.

    @contextlib.contextmanager
    def caught_up(self, run: LiveRun) -> Iterator[Run | None]:
        """Locks the run and takes every queued fact. Yields None if the run is over or the lock is busy."""
        guard = self.shared.facts.guard
        if run.state is not State.ACTIVE or not guard.lock.acquire(timeout=_LOCK_WAIT_SECONDS):
            yield None
            return
        try:
            usable = run.state is State.ACTIVE and run is self.current and self._take_facts()
            with guard.held():
                try:
                    yield run.core if usable else None
                except Exception as error:
                    self.give_up(error)
        finally:
            guard.lock.release()

    def figures_of(self, run: LiveRun) -> Figures | None:
        with self.caught_up(run) as core:
            return run.reporting.read(perf_counter()) if core and run.reporting else None
        return None

    def _enclosing_span(self, run: LiveRun) -> Span | None:
        """The parent for a span that the script begins now."""
        outbox, interval, earlier_updates = self.shared.outbox, None, 0
        with outbox.guard.held(_LOCK_WAIT_SECONDS) as free:
            if not free or run.reporting is None:
                return None
            with self.caught_up(run) as core:
                if core is None:
                    return None
                run.reporting.post_intervals()
                # Later updates may hold the end of this interval.
                interval, earlier_updates = core.innermost(perf_counter()), len(outbox.waiting)
            outbox.write(earlier_updates)
            return run.reporting.enclosing_span(interval)

    # For the session.

    def tick(self) -> None:
        try:
            if self.enabled:
                self._tick(self.current)
        except Exception as error:  # the thread must live on, to report a signal
            self.give_up(error)
        for other in self.beside:
            other.tick()
            if not other.training_thread.is_alive():
                other._close(Ending(), device_wait=None)
                with self.shared.facts.guard.lock:
                    self.beside = [each for each in self.beside if each is not other]

    def has_hung(self) -> bool:
        """By this rank's own watchdog, whatever its record says. Any thread may ask, and no lock is taken."""
        return self.enabled and not self.shared.facts.waiting and self.current.idle_beyond_limit(_ROUNDING_SECONDS)

    def exit_called(self) -> None:
        self.current.note_exit(self.training_thread, self.training_thread is local.thread)

    @_locked
    def record_failed_start(self, ending: Ending) -> None:
        if (run := self.current).is_waiting and run.slow_start.is_watched:
            run.take_facts()
            if run.slow_start.counts_as_a_run(run.core, ending.state):
                self._activate(self.training_thread, has_ended=True)

    @_locked
    def cell_began(self) -> None:
        if self.current.is_waiting and self.current.options is None:
            self._start_over()

    def cell_ended(self, error: BaseException | None) -> None:
        if self.current.options is None:
            self.finish(error, wait=False)

    def close_at_exit(self, ending: Ending, killed: bool) -> None:
        wait = _DEVICE_WAIT_WHEN_KILLED if killed else _DEVICE_WAIT_SECONDS
        for other in self.beside:  # only the last run to end may shut the providers down
            other._close(ending if other.training_thread.is_alive() else Ending(), wait)
            other.enabled = False
        self._close(ending, wait, process_exits=True)
        self.enabled = False

    def forget_after_fork(self) -> None:
        if self.current.reporting is not None:
            self.current.reporting.leave_context()
        self.flushing.forget_after_fork()
        self.start_afresh()

    def give_up(self, error: Exception) -> None:
        """After an error in the core itself. A detector, a probe or a sink fails alone."""
        self.enabled = False
        self.training_thread.buffer_facts()
        self.shared.facts.waiting.clear()
        self.current.break_off()
        diagnostics.fault("telemetry", error)

    def _put(self, fact: Fact) -> None:
        if self.enabled and not local.thread.ignored:
            (waiting := self.shared.facts.waiting).append(fact)
            if len(waiting) > MAX_FACTS:
                self._empty_queue()

    @_locked
    def _take_facts(self, at_most: int | None = None) -> bool:
        self.current.take_facts(at_most)
        return True

    def _empty_queue(self) -> None:
        with own_time.counted():
            if self._take_facts():
                self.shared.outbox.send()

    @_locked
    def _nonfinite(self) -> NonFinite | None:
        self.current.take_facts()
        if (found := self.current.core.nonfinite_to_raise(perf_counter(), NonFiniteError.__name__)) is not None:
            self._activate(self.training_thread)
        return found

    def _hand_over(self, thread: ThreadState) -> None:
        if thread is not self.training_thread:
            self.training_thread.buffer_facts()
            self.training_thread = thread
            thread.send_to(self.shared.facts.waiting)

    @_locked
    def _begin(self, options: RunOptions) -> None:
        if self.started:
            self._start_over()
        self.current.options = options
        self.current.expect()
        self._watch_start(is_training=True)

    def _start_over(self) -> None:
        """Drop what a run that has had no step has collected."""
        was_expected = self.current.state is State.EXPECTED
        self.current.give_up_start()
        self.shared.facts.waiting.clear()
        self._next_run(perf_counter())
        if was_expected:
            self.current.expect()

    def _next_run(self, start: float) -> None:
        self.current.move_to(State.ENDED)
        self.current, self.training_thread.must_check_in = LiveRun(self.shared, start), True

    def _watch_start(self, is_training: bool) -> None:
        """After a process's first run, only `init` says that another is coming."""
        start, watched = self.current.slow_start, not self.started or self.current.options is not None
        if is_training and not start.has_own_sign:
            self._listener.training_expected()
        elif not is_training:
            self._listener.watch_start()
        if watched and local.thread is self.training_thread:
            start.has_own_sign, start.in_group = start.has_own_sign or is_training, start.in_group or not is_training
            self.emit.alive(perf_counter())

    def _activate(self, thread: ThreadState, has_ended: bool = False) -> None:
        self._hand_over(thread)
        if not (run := self.current).is_waiting:
            return
        # The script may have set the variable since we were imported.
        if sdk_disabled(os.environ) or process_group.is_loader_worker():
            self.enabled = False
            return
        look_ups = functools.partial(self._enclosing_span, run), functools.partial(self.figures_of, run)
        run.activate(self.shared.count[0] + 1, look_ups, has_ended)
        self.shared.count[0] += 1
        self.started, thread.wants_site, run.is_claimed = self.shared.count[0], True, True
        if not has_ended:
            self._listener.run_activated(run)
            run.begin_watching(thread)

    def _tick(self, run: LiveRun) -> None:
        thread, facts, outbox = self.training_thread, self.shared.facts, self.shared.outbox
        if run.state is State.ACTIVE:
            if self._can_wait(run):
                return
            run.read_host(thread)
            self._apply_readings(run)
            for _ in range(len(facts.waiting) // FACTS_AT_ONCE):
                self._take_facts(FACTS_AT_ONCE - 1)
                outbox.send()
                sleep(_REST_SECONDS)  # a thread that holds the GIL delays a step by 5 ms or more
            with facts.guard.lock:
                if self._watch(run):
                    self._end_run(Ending(), device_wait=None, process_exits=False)
        elif run.slow_start.is_watched:
            run.read_host(thread)
            self._watch(run)
            run.look_for_signs(thread)
        elif run.state is State.EXPECTED:
            self._watch(run)
        if outbox.waiting:
            outbox.send()
        reporting = run.reporting or run.slow_start.reporting
        if reporting and reporting.record and (order := reporting.record.order_to_end) and order != self.refused_order:
            if self.has_hung():
                self._end_hung_job(order, reporting.rank)
            self.refused_order = order

    @_locked
    def _can_wait(self, run: LiveRun) -> bool:
        return run.can_wait(self.training_thread)

    @_locked
    def _apply_readings(self, run: LiveRun) -> None:
        run.core.detectors.memory.run(run.watcher.apply_readings, perf_counter())

    @_locked
    def _watch(self, run: LiveRun) -> bool:
        """True if the run is over."""
        if run.state is State.ACTIVE and run.reporting is not None:
            return run.watch_steps(self.training_thread, run.reporting)
        if run.is_waiting and run.slow_start.is_watched:
            run.watch_start(self.training_thread, self.shared.count[0] + 1)
        elif run.state is State.EXPECTED and run.hangs_in_first_step(self.training_thread):
            self._activate(self.training_thread)
        return False

    def _end_hung_job(self, order: OrderToEnd, rank: int) -> None:
        """The training thread is stuck, so no exit handler could run."""
        try:
            # Whose fault it was is the report's to say, from what each rank was doing.
            self._close(Ending("failed", HUNG_ERROR, HUNG_EXIT_CODE, by_peer=True), None, process_exits=True)
            diagnostics.say(diagnostics.printable(f"rank {rank} exits with {HUNG_EXIT_CODE}: {order.reason}", 600))
            self.flushing.shut_down()
            background.sleep(min(max(0.0, order.exit_at - time.time()), _LONGEST_EXIT_SECONDS))
        finally:
            os._exit(HUNG_EXIT_CODE)

    def _close(self, ending: Ending, device_wait: float | None, process_exits: bool = False) -> bool:
        """Whether there was an active run."""
        deadline = self._end_run(ending, device_wait, process_exits)
        with self.shared.facts.guard.lock:
            if (run := self.current).state is State.BROKEN and run.reporting is not None:
                self._next_run(perf_counter())
                run.reporting.post_end_alone(perf_counter(), ending, process_exits)
        self.shared.outbox.send()  # also where another thread has just ended the run
        if deadline is not None:
            self.flushing.limit_to(deadline)
        return deadline is not None

    def _end_run(self, ending: Ending, device_wait: float | None, process_exits: bool) -> float | None:
        """Gives the deadline for the flush, or None with no active run."""
        if self.current.profiling is not None:
            self.current.profiling.close()
        if self.from_hooks.before_end is not None:
            self.from_hooks.before_end()
        if self.from_hooks.await_saves is not None:
            self.from_hooks.await_saves()
        if ending.out_of_memory:
            self.out_of_memory(ending.out_of_memory)
        self.record_failed_start(ending)
        if (deadline := self._post_end(ending, device_wait, process_exits)) is None:
            self.current.options = None
            if self.from_hooks.unseen_steps and not self.started:
                diagnostics.warn_once(f"no steps were seen: {self.from_hooks.unseen_steps}")
        return deadline

    @_locked
    def _post_end(self, ending: Ending, device_wait: float | None, process_exits: bool) -> float | None:
        run, thread = self.current, self.training_thread
        if run.reporting is None:
            run.give_up_start()
            return None
        ending = ending._replace(phase=thread.phase_of_error(ending.raised) or ending.phase)
        now, deadline = run.finish(thread, ending, device_wait)
        self._listener.run_finished(run.core, ending, now)
        run.reporting.post_end(now, ending, process_exits)
        self._next_run(now)
        return deadline
