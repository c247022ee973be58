"""One run of this process, from before the first sign of a training to its end."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.host import stacks
from otel_train._internal.host.endings import Ending
from otel_train._internal.host.job import process_group
from otel_train._internal.readers.device_steps import DeviceSteps
from otel_train._internal.runtime.flushing import EXPORT_SHARE, Flushing
from otel_train._internal.runtime.options import FromHooks, Providers, RunOptions
from otel_train._internal.runtime.queues import FactQueue, Outbox
from otel_train._internal.runtime.slow_start import SlowStart
from otel_train._internal.runtime.threads import ThreadState
from otel_train._internal.schema.settings import Settings, sdk_disabled
from otel_train._internal.schema.thresholds import STALL_LONG_SECONDS
from otel_train._internal.util import diagnostics

if TYPE_CHECKING:
    from otel_train._internal.core.health.lookout import Lookout
    from otel_train._internal.core.run import Run
    from otel_train._internal.host.job.identity import Identity, SharedIds, Start
    from otel_train._internal.profiling.director import Director
    from otel_train._internal.runtime.reporting import LookUps, Reporting
    from otel_train._internal.runtime.watching import Watcher

_MAX_EARLY_INTERVALS = 256
_CONTEXT_TRIES = 64
_MOST_WAITING = 2048  # facts. Larger batches save nothing more


class State(enum.Enum):
    IDLE = "it collects facts, and nothing says that the script will train"
    EXPECTED = "the script has made an optimizer or a DDP wrapper, or has called `init`"
    ACTIVE = "it has reached its first step, or has failed or hung on the way, and is being reported"
    BROKEN = "the core has raised an error, and only the way that the run ends is still to be reported"
    ENDED = "the next run has taken its place"


_TRANSITIONS = {
    State.IDLE: {State.EXPECTED, State.ACTIVE, State.ENDED},
    State.EXPECTED: {State.ACTIVE, State.ENDED},
    State.ACTIVE: {State.BROKEN, State.ENDED},
    State.BROKEN: {State.ENDED},
    State.ENDED: set(),
}


class Shared:
    """What the runs of one process have in common."""

    def __init__(self, flushing: Flushing, from_hooks: FromHooks) -> None:
        self.flushing, self.from_hooks = flushing, from_hooks
        self.facts, self.outbox = FactQueue(), Outbox()
        self.ids: SharedIds = {}
        self.count = [0]  # of the runs that have become active

    def for_another_thread(self) -> Shared:
        """Only the queue of facts is its own."""
        other = copy.copy(self)
        other.facts = FactQueue()
        other.facts.guard = self.facts.guard
        return other


class LiveRun:
    """Hooks read the attributes. `RunControl` calls the methods, under the core's lock unless they say otherwise."""

    def __init__(self, shared: Shared, start: float) -> None:
        self.state = State.IDLE
        self.number: int | None = None  # from 1, once it is active
        self.options: RunOptions | None = None  # given to `init`; None for an inferred run
        self.is_claimed = False  # the training thread has a model for it
        self.raising = False  # hooks must call `stop_if_nonfinite`
        self.profiling: Director | None = None  # hooks must tell it of each step
        self.before_update: Callable[[Emitter], None] | None = None  # hooks must call it before they emit one
        self.device_steps = DeviceSteps()
        self.reporting: Reporting | None = None  # once it is active
        self.slow_start = SlowStart()
        self._shared, self._start = shared, start
        self._context_tries = _CONTEXT_TRIES
        self._lookout: Lookout | None = None  # for the facts since the last that were taken
        self._exit_in_loop_at: int | None = None  # the thread's steps when `sys.exit` was called from its loop

    @functools.cached_property
    def core(self) -> Run:
        """Made on first use, so that a process that never trains does not import the core."""
        from otel_train._internal.core.run import Run

        return Run(self._start, Settings())

    @functools.cached_property
    def watcher(self) -> Watcher:
        from otel_train._internal.runtime.watching import Watcher

        return Watcher(self.core)

    @property
    def is_waiting(self) -> bool:
        """For its first step."""
        return self.state in (State.IDLE, State.EXPECTED)

    @property
    def providers(self) -> Providers:
        own = self.options.providers if self.options else (None, None, None)
        return own if any(own) else self._shared.from_hooks.providers

    def move_to(self, state: State) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise RuntimeError(f"a run can't go from {self.state.name} to {state.name}")
        self.state = state

    def configure(self) -> list[str]:
        """Gives the warnings about bad settings."""
        settings, warnings = (self.options or RunOptions()).all_settings()
        diagnostics.strict = settings.strict
        self.core.configure(settings)
        self.raising = settings.on_nonfinite == "raise"
        return warnings

    def expect(self) -> None:
        if self.state is State.IDLE:
            self.move_to(State.EXPECTED)
        self.configure()

    def take_facts(self, at_most: int | None = None) -> None:
        self._lookout = None
        for batch in self._shared.facts.batches(at_most):
            self.core.take(batch)
            if self.reporting is None:
                del self.core.tally.finished[:-_MAX_EARLY_INTERVALS]
            else:
                self.reporting.post_intervals(if_many=True)

    def activate(self, number: int, look_ups: LookUps, has_ended: bool) -> None:
        from otel_train._internal.runtime.reporting import Reporting

        for warning in self.configure():
            diagnostics.warn_once(warning)
        self.take_facts()
        core, shared, now = self.core, self._shared, perf_counter()
        identity = self._identify(number, "failed" if has_ended else "done")
        self.slow_start.withdraw(identity)
        (self.options or RunOptions()).apply_to(core)
        core.speed.sees_compilation, core.speed.steps.is_on = (
            shared.from_hooks.times_compilation,
            identity.world_size > 1,
        )
        if shared.from_hooks.describe_script is not None and core.tally.settings.capture_config:
            with _or_fault("noting the script's options"):
                core.script, self.before_update = shared.from_hooks.describe_script()
        reporting = Reporting(core, identity, shared.outbox, now)
        reporting.open_sinks(shared.flushing.exports, self.providers, look_ups, now)
        shared.flushing.expect(core.tally.settings.exit_timeout)
        self.move_to(State.ACTIVE)
        self.reporting, self.number = reporting, number

    def begin_watching(self, thread: ThreadState) -> None:
        """What was seen of the start says nothing of the steps."""
        self.core.watchdog.restart_timer(perf_counter())
        vars(self).pop("watcher", None)
        self.watcher.read_delays(thread)
        run = weakref.ref(self)
        self.watcher.sample_lines(thread, lambda: getattr(run(), "state", None) is State.ACTIVE)

    def note_place(self, thread: ThreadState, in_step: bool) -> None:
        """On the training thread, with no lock: where its loop is, and that its own spans belong inside the run."""
        if self.reporting is not None:
            if in_step and thread.wants_site:
                thread.note_site()
            self._context_tries -= 1
            thread.must_check_in = (not self.reporting.make_current() and self._context_tries > 0) or thread.wants_site

    def note_exit(self, thread: ThreadState, is_this_thread: bool) -> None:
        """With no lock."""
        in_loop = is_this_thread and thread.site and thread.site.leads_back(stacks.frames_of(thread.ident))
        self._exit_in_loop_at = thread.steps if in_loop else None

    def give_up_start(self) -> None:
        self.slow_start.withdraw(None)
        self.slow_start = SlowStart(in_group=self.slow_start.in_group)

    def finish(self, thread: ThreadState, ending: Ending, device_wait: float | None) -> tuple[float, float]:
        """Gives the time of the end, and the deadline for the flush. With no `device_wait`, no device is touched."""
        core, began = self.core, perf_counter()
        wait = core.tally.settings.exit_timeout * EXPORT_SHARE
        if device_wait is not None:
            self.device_steps.catch_up(min(device_wait, wait / 2))
        now = perf_counter()
        self.watcher.read_delays(thread)
        self.watcher.apply_readings(now)
        self.take_facts()
        if ending.by_peer and self._shared.from_hooks.times_peer_waits:
            core.detectors.stalls.run(self.watcher.peers.last_look, core.peer_waits)
        core.exited_in_loop = ending.by_exit and self._exit_in_loop_at == thread.steps
        core.finish(now, ending.state, ending.error)
        return now, began + wait

    def break_off(self) -> None:
        if self.state is State.ACTIVE:
            self.move_to(State.BROKEN)
            if self.reporting and self.reporting.record:
                self.reporting.record.cut()

    def idle_beyond_limit(self, allowance: float) -> bool:
        """Whether it has hung for as long as `end_hung_after` says. With no lock."""
        core: Run | None = vars(self).get("core")
        if core is None or core.detectors.stalls.failure or (limit := core.tally.settings.end_hung_after) is None:
            return False
        return perf_counter() - core.watchdog.last_progress >= limit - allowance

    # The background thread calls those below, twice a second.

    def can_wait(self, thread: ThreadState) -> bool:
        """Whether a glance at the new facts is all that this tick needs."""
        lookout, facts, now = self._lookout, self._shared.facts, perf_counter()
        if lookout is None or self.reporting is None or now >= self.reporting.due or len(facts.waiting) > _MOST_WAITING:
            return False
        thread.wants_site = True
        if can_wait := self.core.detectors.spikes.run(lookout.can_wait, facts.after(lookout.facts_seen)):
            self.core.watchdog.seen_moving(now)
        return bool(can_wait)

    def read_host(self, thread: ThreadState) -> None:
        """With no lock, since the kernel may be slow to answer."""
        if "watcher" in vars(self):
            with _or_fault("reading the host"):
                self.watcher.read_delays(thread)
                self.watcher.read_children(thread)
                if self.state is State.ACTIVE:
                    self.core.detectors.memory.run(self.watcher.read_memory)
                if self.reporting is not None:
                    self.core.detectors.mistakes.run(self.reporting.learning.ask_other_ranks)

    def watch_steps(self, thread: ThreadState, reporting: Reporting) -> bool:
        """True once an inferred run has been out of its loop for the idle timeout."""
        core, now = self.core, self._look_at(thread)
        thread.must_check_in = thread.wants_site = True
        reporting.post_if_due(perf_counter())
        if self.profiling is not None:
            self.profiling.schedule.look(core.tally.totals, now)
        else:
            self._lookout = core.detectors.spikes.run(core.lookout)
        is_over = core.watchdog.left_loop and now - core.watchdog.last_progress > core.tally.settings.idle_timeout
        # With its process group still there, other ranks may be waiting for this one.
        return is_over and self.options is None and not (reporting.world_size > 1 and process_group.exists())

    def hangs_in_first_step(self, thread: ThreadState) -> bool:
        """At a prompt, or after a first run, only a hang inside a hook is a stall: nothing may be about to train."""
        if not thread.inside:
            self.core.watchdog.restart_timer(perf_counter())
            return False
        self._look_at(thread)
        return self.core.watchdog.stall is not None

    def watch_start(self, thread: ThreadState, number: int) -> None:
        core, start = self.core, self.slow_start
        now = self._look_at(thread, judge=start.is_training)
        if start.is_training and start.reporting is None and core.watchdog.standstill is not None:
            self._report_slow_start(number, now)
        if start.has_lapsed(core, now):
            start.withdraw(None)
        elif start.reporting is not None:
            patience = core.tally.settings.first_step_timeout or STALL_LONG_SECONDS
            if now - core.watchdog.last_progress > patience:  # until then, its peers may just be starting late
                start.reporting.export_slow_start(self._shared.flushing.exports, self.providers, now)
            start.reporting.post_if_due(now)

    def look_for_signs(self, thread: ThreadState) -> None:
        """With no lock, since the store may be slow to answer."""
        if self.is_waiting:
            with _or_fault("watching the start"):
                self.slow_start.look_for_signs(self.core, thread)

    def _look_at(self, thread: ThreadState, judge: bool = True) -> float:
        """Take the facts so far, and see what the training thread is doing. Gives the time."""
        core, watcher, waiting, now = self.core, self.watcher, thread.waiting, perf_counter()
        self.take_facts()
        if self._shared.from_hooks.times_peer_waits:
            core.detectors.stalls.run(watcher.look_at_peers, thread, waiting, now)
        if self.state is State.ACTIVE:
            core.tick(now)
            core.detectors.speed.run(watcher.follow_speed, thread)
        if judge:
            core.detectors.stalls.run(watcher.look_for_stall, thread, now)
        else:
            core.watchdog.stand_by()
        return now

    def _report_slow_start(self, number: int, now: float) -> None:
        from otel_train._internal.host.job.identity import is_settled
        from otel_train._internal.runtime.reporting import Reporting

        if sdk_disabled(os.environ):
            return
        start, shared, identity = self.slow_start, self._shared, self._identify(number, "slow")
        if identity.world_size == 1 or identity.run_id != start.own_id:  # or no report could join it to its peers'
            start.reporting = Reporting(self.core, identity, shared.outbox, now)
            start.reporting.open_provisional_sinks(
                shared.flushing.exports, self.providers if is_settled() else None, now
            )
            shared.flushing.expect(self.core.tally.settings.exit_timeout)

    def _identify(self, number: int, start: Start) -> Identity:
        from otel_train._internal.host.job.identity import identify, random_id

        options, trainer, shared = self.options or RunOptions(), self.core.fits.trainer, self._shared
        given = options.rank, options.world_size, trainer and trainer.run_name, shared.from_hooks.assignment
        self.slow_start.own_id = own_id = self.slow_start.own_id or random_id()
        return identify(self.core.tally.settings, number, *given, shared.ids, own_id, start)


@contextlib.contextmanager
def _or_fault(part: str) -> Iterator[None]:
    """For work whose failure must end neither the run nor the background thread."""
    try:
        yield
    except Exception as error:
        diagnostics.fault(part, error)
