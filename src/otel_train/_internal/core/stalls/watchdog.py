"""Notices when a run stops making progress, and counts that time as stalled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.health.anomalies import Anomalies, Stall
from otel_train._internal.core.intervals import Checkpoint, Evaluation, Pause
from otel_train._internal.core.stalls.activity import Name, activity_of, has_lasted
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
_LONG_WAIT_SECONDS = 1.0  # after a shorter one, the time before it still counts towards a stall
_SCOPED = {Emitter.scope_begin, Emitter.scope_end, Emitter.checkpoint}


class Activity(NamedTuple):
    """Where the training thread is, going by its facts."""

    phase: str
    step_number: int
    first_step: bool
    between_steps: bool
    fit_is_over: bool


class StackSample(NamedTuple):
    """What the training thread's stack shows."""

    stack: str
    phase: str | None = None
    compiling: bool = False
    debugging: bool = False
    left_loop: bool = False
    busy: bool = False  # it is using the CPU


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


class Watchdog:
    def __init__(self, phase_times: PhaseTimes, tally: Tally, anomalies: Anomalies, peer_waits: PeerWaits) -> None:
        self.last_progress = phase_times.start
        self.threshold: float | None = None  # None while no step is expected
        self.left_loop = False
        self.stall: Stall | None = None
        self.standstill: Standstill | None = None
        self.long_pause: str | None = None  # an evaluation or a save, that other ranks may have long been waiting for
        self._unpaused_at = phase_times.start
        self._phase_times, self._tally, self._anomalies, self._peer_waits = phase_times, tally, anomalies, peer_waits
        self._exempt_until = phase_times.start  # the last time it was doing something that may take longer than a step
        self._waited_until = phase_times.start  # the last time that not even a longer allowance was running
        self._looked_at: float | None = None
        self._longest_pause = {Evaluation.phase: 0.0, Checkpoint.phase: 0.0}
        self._longest_stalls = [0.0, 0.0]
        self._stalled_since = 0.0

    def note_progress(self, batch: Sequence[Fact]) -> bool:
        """The fast path. False if a stall may have ended in this batch, and each fact must go through `follow`."""
        latest = next(filter(None, map(_times, reversed(batch))), None)
        if latest is None:
            return True
        if self.stall is not None or latest[1] - self.last_progress > self.step_threshold:
            return False
        self._progressed(latest[1])
        return True

    def follow(self, fact: Fact, activity: Callable[[str | None], Activity]) -> None:
        if (times := _times(fact)) is None:
            return
        for moment, phase in (times[0], None), (times[1], times[2]):
            if self.stall is None:
                self._find_unseen_stall(moment, activity(phase))
            if self.stall is not None and moment >= self.stall.at:
                self._end_stall(moment)
            if self.stall is None:
                self._progressed(moment)

    def paused(self, pause: Pause) -> None:
        self._longest_pause[pause.phase] = max(self._longest_pause[pause.phase], pause.end - pause.start)

    def restart_timer(self, now: float) -> None:
        if self.stall is None:
            self.last_progress = self._looked_at = now

    def is_at_ease(self) -> bool:
        """Whether a run that goes on moving needs no look for some seconds."""
        is_busy = self.stall or self.standstill or self.long_pause or self._peer_waits.since is not None
        return not is_busy and self.step_threshold >= thresholds.STALL_MIN_SECONDS

    def seen_moving(self, now: float) -> None:
        """In place of `look`, while new steps wait in the queue."""
        self._looked_at = self._unpaused_at = now

    def take_back(self) -> None:
        """It has been switched off, and would never notice the run moving again."""
        self.stand_by()
        self.stall, self.long_pause, self.left_loop = None, None, False

    def stand_by(self) -> None:
        """In place of `look`, while nothing says that this process trains."""
        self.threshold = self.standstill = None

    def look(self, now: float, activity: Activity, sample: Callable[[], StackSample]) -> None:
        self._looked_at = now
        long, limit = self._long_threshold(activity), self.step_threshold
        self._unpaused_at = self._unpaused_at if activity.phase in self._longest_pause else now
        self.long_pause = activity.phase if now - self._unpaused_at > thresholds.STANDSTILL_SHARE * limit else None
        still = now - self.last_progress > thresholds.STANDSTILL_SHARE * min(limit, long or limit)
        if (seen := sample() if still else None) is not None:
            self.left_loop = (seen.left_loop or activity.fit_is_over) and activity.between_steps
            if seen.compiling:
                long = self._long_threshold(activity._replace(first_step=True))
            if seen.phase is not None and activity.phase in ("other", "startup"):
                activity = activity._replace(phase=seen.phase)
        if self.stall is not None:
            self._phase_times.stall(self._stalled_since, now)
        else:
            self._judge(now, activity, seen, long, limit)
        self._note_standstill(now, activity, seen, long, limit)

    def _judge(
        self, now: float, activity: Activity, seen: StackSample | None, long: float | None, limit: float
    ) -> None:
        if seen is not None and (waiting_since := self._peer_waits.since) is not None:
            # The stall is another rank's. If none owns up to it, the alert still fires after a save's allowance.
            self.threshold = self._long_threshold(activity._replace(phase=Checkpoint.phase))
            if now - waiting_since > _LONG_WAIT_SECONDS:
                self._exempt_until = self._waited_until = now
            return
        prepares = activity.phase == "startup" and not self._tally.settings.first_step_timeout
        if seen is not None and (self.left_loop or seen.debugging or (prepares and seen.busy)):
            self._exempt_until, self.threshold = now, None
            self._waited_until = now if prepares else self._waited_until
            return
        if long is not None:
            self._exempt_until = now
        since = max(self.last_progress, self._exempt_until if long is None else self._waited_until)
        self.threshold = since - self.last_progress + (long or limit)
        if seen is not None and (idle := now - self.last_progress) > self.threshold:
            self._begin_stall(since, Stall(activity.step_number, now, activity.phase, idle, self.threshold, seen.stack))

    def _note_standstill(
        self, now: float, activity: Activity, seen: StackSample | None, long: float | None, limit: float
    ) -> None:
        if seen is None:
            self.standstill = None
            return
        peers, before, stalled = self._peer_waits.latest, self.standstill, self.stall is not None
        excused = not (peers.waiting or stalled) and self._is_excused(now, activity, seen, long, limit)
        since = self._peer_waits.since or (self.last_progress if before is None else now)
        if before and (before.peers, before.phase, before.left_loop) != (peers, activity.phase, self.left_loop):
            before = None
        if before and (before.excused == excused or stalled):
            since = before.since
        is_long = has_lasted(now - since, limit)
        # A short wait does not end a stall, or a rank that hangs in a loop of collectives would keep changing its word.
        waiting = bool(peers.waiting) and (is_long or not stalled)
        name = activity_of(waiting=waiting, stalled=stalled, excused=excused, is_long=is_long)
        if before is None or (before.activity, before.excused) != (name, excused):
            self.standstill = Standstill(
                name, since, activity.step_number, activity.phase, limit, peers, self.left_loop, excused, seen.stack
            )

    def _is_excused(self, now: float, activity: Activity, seen: StackSample, long: float | None, limit: float) -> bool:
        settings = self._tally.settings
        if seen.debugging:
            return True
        # No step says how long the work before or after the loop takes, so the use of the CPU must.
        if self.left_loop:
            allowed = limit if settings.stall_timeout else thresholds.STALL_LONG_SECONDS
            return seen.busy and now - self.last_progress < allowed
        if activity.phase == "startup":
            return seen.busy or bool(settings.first_step_timeout)
        return long is not None

    def close(self, now: float) -> None:
        if self.stall is not None:
            self._end_stall(now)

    def _progressed(self, moment: float) -> None:
        if moment > self.last_progress:
            self.last_progress, self.left_loop, self.standstill = moment, False, None

    def _find_unseen_stall(self, moment: float, activity: Activity) -> None:
        """Detect a stall afterwards: a suspended process, or a call that holds the GIL, stops our thread too."""
        since, limit = max(self.last_progress, self._exempt_until), self.step_threshold
        unwatched = self._looked_at is not None and self._looked_at <= since + limit < moment
        if unwatched and self._long_threshold(activity) is None:
            self._begin_stall(since, Stall(activity.step_number, moment, activity.phase, moment - since, limit, None))

    def _begin_stall(self, since: float, stall: Stall) -> None:
        self.stall, self._stalled_since = stall, since
        self._anomalies.add(stall)
        self._phase_times.stall(since, stall.at)

    def _end_stall(self, moment: float) -> None:
        self._phase_times.stall(self._stalled_since, moment)
        self._longest_stalls = sorted([*self._longest_stalls, moment - self._stalled_since])[1:]
        self.stall = None

    @property
    def step_threshold(self) -> float:
        # A stall that has come twice is normal for this script, such as a slow start of each epoch.
        recurring = min(thresholds.STALL_RECURRING_FACTOR * self._longest_stalls[0], thresholds.STALL_LONG_SECONDS)
        by_steps = thresholds.STALL_STEP_FACTOR * self._tally.typical_duration
        return self._tally.settings.stall_timeout or max(thresholds.STALL_MIN_SECONDS, by_steps, recurring)

    def _long_threshold(self, activity: Activity) -> float | None:
        """None where the limit is that of an ordinary step."""
        settings, usual = self._tally.settings, max(thresholds.STALL_LONG_SECONDS, self.step_threshold)
        if activity.phase in self._longest_pause:
            given = settings.evaluation_timeout if activity.phase == Evaluation.phase else settings.checkpoint_timeout
            return given or max(usual, thresholds.STALL_PAUSE_FACTOR * self._longest_pause[activity.phase])
        return (settings.first_step_timeout or usual) if activity.first_step else None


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
