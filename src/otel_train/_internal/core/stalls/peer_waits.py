"""The time that this rank waits for other ranks: in each step, in total, and at this moment."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from otel_train._internal.core.facts import WaitedIn
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.intervals import Step
from otel_train._internal.core.stalls.progress import Progress

_MAX_UNSETTLED, _MAX_KINDS = 65_536, 32


class Collective(NamedTuple):
    name: str | None = None
    group: str | None = None  # the same on all of its ranks
    sequence: int | None = None  # its number in that group

    def __str__(self) -> str:
        return (self.name or "a collective") + ("" if self.sequence is None else f" (number {self.sequence:,})")


RENDEZVOUS = Collective("init_process_group")  # left out of the total, since much of it is a rank's own set-up
FILE_POLL, STORE = Collective("a poll for a file"), Collective("a call to a store")
INDIRECT = FILE_POLL.name, STORE.name  # a wait for something that a peer, or nobody, is to provide


class PeerSample(NamedTuple):
    """What this rank is doing about its peers, as the background thread sees it."""

    waiting: bool | None = None  # None where a wait would not be seen
    since: float | None = None  # where a hook is timing the wait
    collective: Collective | None = None  # the one that it is in, or else the last that it finished
    runs_ahead: bool = False  # its collectives are only queued
    syncing: bool = False  # it has been seen waiting for its device, and so perhaps for a collective
    groups: tuple[Progress, ...] = ()  # once the counts have stood for a while
    neighbour_gone: bool | None = None  # a GPU's backend may take minutes to notice that a peer has died
    error: tuple[str, str | None] | None = None  # the class and the line of an exception that it carries into its wait


class PeerWaits:
    def __init__(self, phase_times: PhaseTimes) -> None:
        self.latest = PeerSample()
        self.since: float | None = None  # when the present wait began
        self.point_to_point = False  # it sends and receives, as the stages of a pipeline do
        self.unplaced: list[tuple[float, float]] = []  # waits that no hook was around, so their phase is not known yet
        self._placed: deque[tuple[float, float, str]] = deque(maxlen=_MAX_UNSETTLED)
        self.by_kind: defaultdict[WaitedIn, float] = defaultdict(float)  # seconds
        self._timed = self._incomplete = False
        self._seconds = self._counted_until = 0.0
        self._phase_times = phase_times

    @property
    def are_timed(self) -> bool:
        return self._timed and not self._incomplete

    @property
    def seconds(self) -> float | None:
        """On the host's clock."""
        return self._seconds if self.are_timed else None

    def add(self, start: float, end: float, phase: str | None, where: WaitedIn | None) -> None:
        self._timed = True
        self._add_kind(where, end - start)
        self._count(start, end)
        if phase is not None:
            self._placed.append((start, end, phase))
            return
        self.unplaced.append((start, end))
        if len(self.unplaced) >= _MAX_UNSETTLED:
            self.place("other", start)

    def add_up(self, starts: Sequence[float], ends: Sequence[float], where: WaitedIn | None) -> None:
        """Those of steady steps, which have their phases already."""
        self._seconds += (seconds := sum(map(operator.sub, ends, starts)))
        self._add_kind(where, seconds)

    def is_settled(self, latest: Step) -> bool:
        """Whether the latest step has all the waits so far, and no later one has been counted while it went on."""
        is_alike = self.are_timed == (latest.peer_waits is not None)
        return is_alike and not (self.unplaced or self._placed) and self._counted_until <= latest.end

    def place(self, phase: str, since: float) -> None:
        """The time since then has turned out to be in this phase."""
        self._placed.extend((start, end, phase if start >= since else "other") for start, end in self.unplaced)
        self.unplaced.clear()

    def some_are_untimed(self) -> None:
        self._incomplete = True

    def look(self, now: float, sample: PeerSample) -> None:
        goes_on = self.since is not None and sample.collective == self.latest.collective
        self.since = (sample.since or (self.since if goes_on else now)) if sample.waiting else None
        self.latest = sample
        if self.since is not None and sample.collective != RENDEZVOUS:
            self._timed = self._timed or sample.since is not None
            self._count(self.since, now)

    def settle(self, step: Step) -> None:
        """Give a step its waits. Those in an evaluation or a checkpoint are no part of it."""
        self.place("other", step.end)
        waits: dict[str, float] = {}
        later = []
        while self._placed:
            start, end, phase = wait = self._placed.popleft()
            if start >= step.end:
                later.append(wait)
            elif end > self._phase_times.step_begins(step):
                waits[phase] = waits.get(phase, 0.0) + self._phase_times.unpaused(start, end)
        self._placed.extend(later)
        step.peer_waits = waits

    def _add_kind(self, where: WaitedIn | None, seconds: float) -> None:
        has_room = where in self.by_kind or len(self.by_kind) < _MAX_KINDS
        self.by_kind[where if where and has_room else WaitedIn()] += seconds

    def _count(self, start: float, end: float) -> None:
        # A long wait is counted as it goes on, and is then reported by its hook as well.
        if end > self._counted_until:
            self._seconds += end - max(start, self._counted_until)
            self._counted_until = end
