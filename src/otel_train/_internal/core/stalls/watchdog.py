"""Notices when a run stops making progress, and counts that time as stalled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.health.anomalies import Anomalies, Stall
from otel_train._internal.core.intervals import Checkpoint, Evaluation, Pause
from otel_train._internal.core.stalls.activity import Name, activity_of, has_lasted
from otel_train._internal.core.stalls.allowances import Allowances, PauseClock, Position
from otel_train._internal.core.stalls.peer_waits import PeerSample, PeerWaits
from otel_train._internal.core.steps.tally import Tally
from otel_train._internal.schema import thresholds

# Facts that begin with a start and an end, and the phase between the two.
_TIMED = {
    Emitter.fetch: "data",
    Emitter.pass_end: "data",
    Emitter.forward: "forward",
    Emitter.backward: "backward",
    Emitter.update: "optimizer",
}
# Facts that begin with a moment at which the training thread made progress.
_MOMENTS = {
    Emitter.step_begin,
    Emitter.step_end,
    Emitter.rollout_begin,
    Emitter.rollout_end,
    Emitter.fit_begin,
    Emitter.fit_step_begin,
    Emitter.fit_step_end,
    Emitter.fit_end,
    Emitter.alive,
}
_TRAINING = {Emitter.backward, Emitter.update, Emitter.step_end, Emitter.fit_step_end, Emitter.fit_end}
_LONG_WAIT_SECONDS = 1.0  # after a shorter one, the time before it still counts towards a stall
_SCOPED = {Emitter.scope_begin, Emitter.scope_end, Emitter.checkpoint}


class StackSample(NamedTuple):
    """What the training thread's stack shows."""

    stack: str
    phase: str | None = None
    compiling: bool = False
    debugging: bool = False
    left_loop: bool = False
    busy: bool = False  # it is using the CPU, or a child process is doing its work


class Standstill(NamedTuple):
    """What a rank is doing while it makes no progress. The report sets the ranks' standstills side by side."""

    activity: Name
    since: float
    step_number: int
    phase: str
    threshold: float  # that of an ordinary step
    peers: PeerSample
    left_loop: bool
    excused: bool  # it is doing something that may take this long, such as saving
    stack: str
    is_early: bool = False  # it is too short to be recorded
    is_long: bool = False
    is_overdue: bool = False  # it has lasted long enough for a page


class Watchdog:
    def __init__(self, phase_times: PhaseTimes, tally: Tally, anomalies: Anomalies, peer_waits: PeerWaits) -> None:
        self.last_progress = phase_times.start
        self.threshold: float | None = None  # None while no step is expected
        self.left_loop = False
        self.stall: Stall | None = None
        self.standstill: Standstill | None = None
        self.long_pause: Standstill | None = None  # an evaluation that goes on moving, which other ranks may wait for
        self._phase_times, self._tally, self._anomalies, self._peer_waits = phase_times, tally, anomalies, peer_waits
        self._allowances, self._pause = Allowances(tally), PauseClock(phase_times.start)
        self._exempt_until = phase_times.start  # the last time it was doing something that may take longer than a step
        self._waited_until = phase_times.start  # the last time that not even a longer allowance was running
        self._worked_at: float | None = None  # since its last progress
        self._is_endless = False  # an evaluation has outlasted its allowance, so its batches are no longer progress
        self._looked_at: float | None = None
        self._stalled_since = self._page_at = 0.0

    def note_progress(self, batch: Sequence[Fact]) -> bool:
        """The fast path. False if a stall may have ended in this batch, and each fact must go through `follow`."""
        latest = next(filter(None, map(_times, reversed(batch))), None)
        if latest is None:
            return True
        if self.stall is not None or self._is_endless or latest[1] - self.last_progress > self.step_threshold:
            return False
        self._progressed(latest[1])
        return True

    def follow(self, fact: Fact, position: Callable[[str | None], Position]) -> None:
        self._is_endless = self._is_endless and fact[0] not in _TRAINING
        if (times := _times(fact)) is None or self._is_endless:
            return
        for moment, phase in (times[0], None), (times[1], times[2]):
            if self.stall is None:
                self._find_unseen_stall(moment, position(phase))
            if self.stall is not None and moment >= self.stall.at:
                self._end_stall(moment)
            if self.stall is None:
                self._progressed(moment)

    def paused(self, pause: Pause) -> None:
        self._allowances.paused(pause)

    def seen_working(self, since: float, now: float) -> None:
        """In a call that held the GIL, so that no `look` could see it."""
        if now - since < self._allowances.for_work:
            self._exempt_until = now

    def restart_timer(self, now: float) -> None:
        if self.stall is None:
            self.last_progress = self._looked_at = now

    def is_at_ease(self) -> bool:
        """Whether a run that goes on moving needs no look for some seconds."""
        is_busy = self.stall or self.standstill or self.long_pause or self._peer_waits.since is not None
        return not is_busy and self.step_threshold >= thresholds.STALL_MIN_SECONDS

    def seen_moving(self, now: float) -> None:
        """In place of `look`, while new steps wait in the queue."""
        self._looked_at = now
        self._pause.restart(now)

    def take_back(self) -> None:
        """It has been switched off, and would never notice the run moving again."""
        self.stand_by()
        self.stall, self.long_pause, self.left_loop = None, None, False

    def stand_by(self) -> None:
        """In place of `look`, while nothing says that this process trains."""
        self.threshold = self.standstill = None

    def is_still(self, now: float) -> bool:
        """Whether it has made no progress for so long that it should say what it is doing."""
        quiet = min(thresholds.STANDSTILL_SHARE * self.step_threshold, thresholds.STALL_LONG_SECONDS)
        return now - self.last_progress > quiet

    def look(self, now: float, position: Position, sample: Callable[[], StackSample]) -> None:
        self._looked_at = now
        self._watch_pause(now, position, sample)
        long, idle = self._allowances.at(position, moving=self._is_endless), now - self.last_progress
        still = self.is_still(now) or (long is not None and idle > thresholds.STANDSTILL_SHARE * long)
        early = max(thresholds.EARLY_SECONDS, thresholds.EARLY_STEPS * self._tally.typical_duration)
        is_early = not still and idle > early and self._peer_waits.latest.runs_ahead and position.phase != "startup"
        if (seen := sample() if still or is_early else None) is not None:
            self.left_loop = (seen.left_loop or position.fit_is_over) and position.between_steps
            self._worked_at = now if seen.busy and still else self._worked_at
            if seen.compiling:
                long = self._allowances.for_compiling(position, seen.busy)
            elif seen.busy and still and long is None and not self._tally.settings.stall_timeout:
                long = self._allowances.for_work
            if seen.phase is not None and position.phase in ("other", "startup"):
                position = position._replace(phase=seen.phase)
        if self.stall is not None:
            self._phase_times.stall(self._stalled_since, now)
        else:
            self._judge(now, position, seen if still else None, long)
        self.standstill = self._standstill(now, position, seen, long, is_early) if seen else None

    def _watch_pause(self, now: float, position: Position, sample: Callable[[], StackSample]) -> None:
        """An evaluation that goes from batch to batch is no standstill, but it must end some time."""
        lasted, counted = self._pause.look(now, position)
        peers, limit = self._peer_waits.latest, self.step_threshold
        self._is_endless = self._is_endless and position.phase == Evaluation.phase
        if lasted <= thresholds.STANDSTILL_SHARE * limit:
            self.long_pause = None
        elif self.long_pause is None or self.long_pause.phase != position.phase:
            where = now - lasted, position.step_number, position.phase, limit
            self.long_pause = Standstill("busy", *where, PeerSample(False), False, True, "")
        is_past = position.phase == Evaluation.phase and counted > (self._allowances.at(position, moving=True) or 0)
        if is_past and not self._is_endless and not self.is_still(now):
            # After its loop a script may evaluate for as long as it likes, unless it has peers.
            has_peers = peers.runs_ahead or peers.waiting is not None
            if has_peers or not (position.fit_is_over or sample().left_loop):
                self._is_endless, self.last_progress = True, now - counted
                self._waited_until = min(self._waited_until, self.last_progress)

    def _judge(self, now: float, position: Position, seen: StackSample | None, long: float | None) -> None:
        if seen is not None and (waiting_since := self._peer_waits.since) is not None and not self._is_endless:
            # The stall is another rank's. If none owns up to it, the alert still fires after a save's allowance.
            saving = position._replace(phase=Checkpoint.phase)
            self.threshold = self._allowances.at(position if position.phase == "startup" else saving)
            if now - waiting_since > _LONG_WAIT_SECONDS:
                self._exempt_until = self._waited_until = now
            return
        prepares = position.phase == "startup" and not self._tally.settings.first_step_timeout
        if seen is not None and (self.left_loop or seen.debugging or (prepares and seen.busy)):
            self._exempt_until, self.threshold = now, None
            self._waited_until = now if prepares else self._waited_until
            return
        if long is not None:
            self._exempt_until = now
        since = max(self.last_progress, self._exempt_until if long is None else self._waited_until)
        self.threshold = since - self.last_progress + (long or self.step_threshold)
        if seen is not None and (idle := now - self.last_progress) > self.threshold:
            peers = self._peer_waits.latest
            may_wait = peers.runs_ahead and peers.waiting is None
            stall = Stall(position.step_number, now, position.phase, idle, self.threshold, seen.stack, may_wait)
            self._begin_stall(now if self._is_endless else since, stall, was_allowed=long is not None)

    def _standstill(
        self, now: float, position: Position, seen: StackSample, long: float | None, is_early: bool
    ) -> Standstill:
        peers, before, stalled = self._peer_waits.latest, self.standstill, self.stall is not None
        limit, before = self.step_threshold, None if before and before.is_early and not is_early else before
        excused = not (peers.waiting or stalled) and self._is_excused(now, position, seen, long)
        since = self._peer_waits.since or (self.last_progress if before is None else now)
        place = _wait_of(peers), position.phase, self.left_loop
        if before and (_wait_of(before.peers), before.phase, before.left_loop) == place:  # noqa: SIM102
            if before.excused == excused or stalled:
                since = before.since
        is_long = has_lasted(now - since, limit)
        # A short wait does not end a stall, or a rank that hangs in a loop of collectives would keep changing its word.
        waiting = bool(peers.waiting) and (is_long or not stalled)
        name = activity_of(waiting=waiting, stalled=stalled, excused=excused, is_long=is_long)
        # The first collective connects the ranks, which may take minutes in a large job.
        connects = name == "waiting" and position.phase == "startup"
        allowed = (long or limit) if connects else self._allowances.before_a_page(limit)
        due = self._page_at if name == "stalled" else since + allowed
        where = position.step_number, position.phase, limit, peers, self.left_loop
        made = Standstill(name, since, *where, excused, seen.stack, is_early, is_long, name != "busy" and now >= due)
        return before if before and made._replace(stack=before.stack) == before else made

    def _is_excused(self, now: float, position: Position, seen: StackSample, long: float | None) -> bool:
        settings = self._tally.settings
        if seen.debugging:
            return True
        # Work may be broken by short waits, as for a file to be read.
        works = self._worked_at is not None and now - self._worked_at < self.step_threshold
        if self.left_loop:
            allowed = self.step_threshold if settings.stall_timeout else thresholds.STALL_LONG_SECONDS
            return works and now - self.last_progress < allowed
        if position.phase == "startup":
            return seen.busy or bool(settings.first_step_timeout)
        return long is not None or (works and not settings.stall_timeout)

    def close(self, now: float) -> None:
        if self.stall is not None:
            self._end_stall(now)

    def _progressed(self, moment: float) -> None:
        if moment > self.last_progress:
            self.last_progress, self.left_loop, self.standstill, self._worked_at = moment, False, None, None

    def _find_unseen_stall(self, moment: float, position: Position) -> None:
        """Detect a stall afterwards: a suspended process, or a call that holds the GIL, stops our thread too."""
        since, limit = max(self.last_progress, self._exempt_until), self.step_threshold
        unwatched = self._looked_at is not None and self._looked_at <= since + limit < moment
        if unwatched and self._allowances.at(position) is None:
            self._begin_stall(since, Stall(position.step_number, moment, position.phase, moment - since, limit, None))

    def _begin_stall(self, since: float, stall: Stall, was_allowed: bool = False) -> None:
        self.stall, self._stalled_since = stall, since
        grace = stall.at + thresholds.STALL_GRACE_SECONDS
        self._page_at = grace if was_allowed else max(grace, since + self._allowances.before_a_page(0.0))
        self._anomalies.add(stall)
        self._phase_times.stall(since, stall.at)

    def _end_stall(self, moment: float) -> None:
        self._phase_times.stall(self._stalled_since, moment)
        self._allowances.stalled(moment - self._stalled_since)
        self.stall = None

    @property
    def step_threshold(self) -> float:
        return self._allowances.for_a_step


def _wait_of(peers: PeerSample) -> object:
    return (peers.since, peers.collective) if peers.waiting else None


def _times(fact: Fact) -> tuple[float, float, str] | None:
    """None for a fact that shows no progress of the training thread."""
    kind = fact[0]
    if kind in _TIMED or kind is Emitter.phase:
        return fact[1], fact[2], _TIMED.get(kind) or fact[3]
    if kind in _MOMENTS:
        return fact[1], fact[1], "other"
    if kind not in _SCOPED or getattr(fact[1], "background", False):
        return None
    scope = fact[1]
    if kind is Emitter.checkpoint:
        return scope.start, scope.blocked_until or scope.end, scope.phase
    if getattr(scope, "blocked_until", None) is not None:  # the end of an asynchronous save
        return None
    moment = scope.start if kind is Emitter.scope_begin else fact[2]
    return moment, moment, "other"
