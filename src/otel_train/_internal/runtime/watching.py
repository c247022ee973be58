"""Looks at the training thread from the background thread: its stack, its children, and what the host gives it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from time import perf_counter

import psutil

from otel_train._internal.compat import callbacks, switching
from otel_train._internal.core.figures.windows import Delays
from otel_train._internal.core.health.memory_growth import MemoryUse, MemoryWatch
from otel_train._internal.core.run import Run
from otel_train._internal.core.speed.leaks import Usage
from otel_train._internal.core.stalls.watchdog import StackSample
from otel_train._internal.hardware.host import HostMonitor, ThreadTimes, own_memory, thread_times
from otel_train._internal.hardware.loader_workers import loader_workers
from otel_train._internal.host import pauses, stacks
from otel_train._internal.host.sampling.sampler import Sampler
from otel_train._internal.host.workers.hangs import stack_with_worker
from otel_train._internal.runtime.peer_watch import PeerWatch
from otel_train._internal.runtime.threads import ThreadState
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.mistakes import HOT_LINES
from otel_train._internal.util import background

_SHORTEST_SECONDS = 0.05  # between two readings of the thread's times
_BUSY_SECONDS = 2.0  # that a thread counts as busy after it has used the CPU
_MEMORY_SECONDS = 1.0, 30.0  # between readings: a part of the run so far, smaller once half is used
_USAGE_SECONDS, _USAGE_SHARE = (0.4, 600.0), 1 / 16  # the same, for its growth with the steps
_MEMORY = catalog.HOST_MEMORY_LIMIT, catalog.HOST_MEMORY_AVAILABLE, catalog.PROCESS_MEMORY, catalog.LOADER_MEMORY


class Watcher:
    """One for each run. The `read` methods may block on the kernel, so they are called outside the core's lock."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.peers = PeerWatch(run.watchdog)
        self._children = pauses.Children()
        self._children_due, self._child_works = 0.0, False
        self._worked: tuple[float, float] | None = None  # a stretch in which our own thread could not run
        self._host: HostMonitor | None = None
        self._memory_watch = MemoryWatch()
        self._memory: MemoryUse | None = None
        self._memory_due = self._busy_until = 0.0
        self._earlier: tuple[float, int, ThreadTimes | None, float] | None = None
        self._delays = Delays()
        self._sampler: Sampler | None = None
        self._own_memory: tuple[int, int] | None = None
        self._began, self._usage_due, self._in_loader = perf_counter(), 0.0, 0

    def sample_lines(self, thread: ThreadState, is_wanted: Callable[[], bool]) -> None:
        """With no GIL, another thread's frames can't be read safely."""
        run = self._run
        if HOT_LINES not in (run.tally.settings.skip_checks or ()) and getattr(sys, "_is_gil_enabled", lambda: True)():
            sampler = self._sampler = Sampler(thread, run.speed.lines.waiting.append, is_wanted)
            sampler.workers.pids, sampler.quick_turn = loader_workers.in_open_passes, switching.quick_turn
            with contextlib.suppress(RuntimeError):  # no further thread is allowed
                background.start(functools.partial(run.detectors.sampler.run, sampler.run), "otel-train-lines")

    def follow_speed(self, thread: ThreadState) -> None:
        """After the facts so far, so that a reading of memory has its own step."""
        run, held, self._own_memory = self._run, self._own_memory, None
        if self._sampler is not None:
            self._sampler.thread, self._sampler.accelerated = thread, run.trained.accelerated
        if held is not None and run.steps.count > thresholds.WARM_UP_STEPS:
            on_device = run.trained.memory.allocated if run.trained.memory else 0
            run.speed.add_memory(Usage(run.steps.count, *held, self._in_loader, on_device))

    def read_delays(self, thread: ThreadState) -> None:
        now, earlier = perf_counter(), self._earlier
        if earlier is not None and now - earlier[0] < _SHORTEST_SECONDS:
            return
        times, collecting = thread_times(thread.native_id), callbacks.garbage_seconds()
        self._earlier = now, thread.native_id, times, collecting
        if earlier is None:
            return
        (then, same_id, times_then, collecting_then), cpu_wait = earlier, None
        if times and times_then and same_id == thread.native_id:
            cpu_wait = min(1.0, (times.waiting - times_then.waiting) / (now - then))
            running = (times.running - times_then.running) / (now - then)
            if running > thresholds.BUSY_CPU_SHARE or cpu_wait > thresholds.CPU_STARVED_SHARE:
                self._busy_until = now + _BUSY_SECONDS
                self._worked = (then, now) if now - then > thresholds.STALL_MIN_SECONDS else None
        part = (collecting - collecting_then) / (now - then)
        self._delays = Delays(cpu_wait, part if 0 <= part <= 1 else None)

    def read_memory(self) -> None:
        if (now := perf_counter()) >= self._usage_due:
            self._usage_due = now + min(max(_USAGE_SECONDS[0], (now - self._began) * _USAGE_SHARE), _USAGE_SECONDS[1])
            with contextlib.suppress(psutil.Error, OSError):
                self._own_memory, self._in_loader = own_memory(), loader_workers.memory() or 0
        if now >= self._memory_due and self._run.steps.count > thresholds.WARM_UP_STEPS:
            shortest, longest = _MEMORY_SECONDS
            self._host = self._host or HostMonitor()
            values = self._host.read(*_MEMORY)
            self._memory = MemoryUse(*(int(values.get(each, 0)) for each in _MEMORY)) if _MEMORY[0] in values else None
            parts = 4 if self._memory and self._memory.available > self._memory.limit / 2 else 20
            self._memory_due = now + min(max(shortest, (now - self._run.start) / parts), longest)

    def apply_readings(self, now: float) -> None:
        """Before the facts that the readings were taken during."""
        run, memory, self._memory = self._run, self._memory, None
        run.phase_times.windows.set_delays(self._delays)
        if (worked := self._worked) is not None:
            self._worked = None
            run.watchdog.seen_working(*worked)
        if memory is not None and (growth := self._memory_watch.add(memory, run.steps.number, now)):
            run.anomalies.add(growth)

    def look_at_peers(self, thread: ThreadState, timed: tuple[float, str | None] | None, now: float) -> None:
        """`timed` is what `thread.waiting` was at `now`, before the facts up to then were taken."""
        self._run.peer_waits.look(now, self.peers.sample(thread, timed, now, busy=now < self._busy_until))

    def look_for_stall(self, thread: ThreadState, now: float) -> None:
        self._run.watchdog.look(now, self._run.activity(thread.phase()), lambda: self._sample(thread, now))

    def read_children(self, thread: ThreadState) -> None:
        """Only at a standstill, since finding them takes a look at every process."""
        now, watchdog = perf_counter(), self._run.watchdog
        if not watchdog.is_still(now + _BUSY_SECONDS) or self._run.peer_waits.since is not None:
            self._children_due, self._child_works = 0.0, False
        elif now >= self._children_due:
            is_first, self._children_due, workers = not self._children_due, now + _BUSY_SECONDS, loader_workers.pids()
            loads = self._children.loader_share(workers, now) > thresholds.BUSY_CPU_SHARE and not is_first
            if workers and thread.phase() == "data":
                self._child_works = loads
            else:
                frames, pause = stacks.frames_of(thread.ident), now - watchdog.last_progress
                self._child_works = self._children.are_waited_for(frames, workers, pause)

    def _sample(self, thread: ThreadState, now: float) -> StackSample:
        frames = stacks.frames_of(thread.ident)
        return StackSample(
            stack=stack_with_worker(frames),
            phase=stacks.phase_of(frames),
            compiling=stacks.any_is_compiling(),
            debugging=stacks.is_debugging(frames),
            left_loop=thread.site is not None and thread.site.is_left(frames),
            busy=now < self._busy_until or self._child_works,
        )
