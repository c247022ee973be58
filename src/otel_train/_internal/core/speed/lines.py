"""Adds up the samples of the training thread's stack, by the script's line and by stretch of steps."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.schema import phases, thresholds

_MAX_WAITING, _MAX_PLACES = 16_384, 1024
_SHORTEST_STRETCH_SECONDS, _STRETCH_SHARE = 0.5, 1 / 24  # of the run so far
_MOST_SHOWN = 10
_OWN_PHASES = "data", "rollout"  # the script's own code may run in these


class Place(NamedTuple):
    file: str
    line: int
    function: str
    phase: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"


UNPLACED = Place("", 0, "", "other")  # Python that let go of the interpreter's lock before it could be looked at
Sample: TypeAlias = tuple[float, float, Place | None]  # when, and for how many seconds. None: in no line of the script


@dataclass
class Stretch:
    until: int = 0  # the run's step count at its end
    seconds: float = 0.0
    by_place: dict[Place, float] = field(default_factory=dict)

    def add(self, later: Stretch) -> None:
        self.until, self.seconds = later.until, self.seconds + later.seconds
        for place, seconds in later.by_place.items():
            self.by_place[place] = self.by_place.get(place, 0.0) + seconds

    def largest(self, count: int) -> dict[Place, float]:
        return dict(sorted(self.by_place.items(), key=itemgetter(1), reverse=True)[:count])


class HotLine(NamedTuple):
    place: Place
    share: float  # of the steps' time


class Lines:
    """A sample waits until its step has ended, since only then is it known to be of no evaluation."""

    def __init__(self, phase_times: PhaseTimes) -> None:
        self.waiting: deque[Sample] = deque(maxlen=_MAX_WAITING)  # the sampler's thread adds to it
        self.unsent: list[Stretch] = []
        self.total, self._open = Stretch(), Stretch()
        self._phase_times = phase_times

    def settle(self, steps: int, is_last: bool) -> None:
        if (ends := self._phase_times.step_ends) is None:
            return
        stretch, total = self._open, self.total
        for _, seconds, place in self._labelled(*ends):
            stretch.seconds += seconds
            if place is not None:
                stretch.by_place[place] = stretch.by_place.get(place, 0.0) + seconds
        if stretch.seconds > (0 if is_last else max(_SHORTEST_STRETCH_SECONDS, total.seconds * _STRETCH_SHARE)):
            stretch.until, self._open = steps, Stretch()
            self.unsent.append(stretch)
            total.add(stretch)
            if len(total.by_place) > _MAX_PLACES:
                total.by_place = total.largest(_MAX_PLACES // 2)

    def _labelled(self, since: float, until: float) -> list[Sample]:
        waiting, labels, samples = self.waiting, self._phase_times.labels, []
        while waiting and waiting[0][0] <= until:
            samples.append(waiting.popleft())
        samples = samples[bisect_right(samples, since, key=itemgetter(0)) :]
        later = [label for label in labels if label[1] > until]
        for start, end, phase in labels if samples else ():
            inside = slice(*(bisect_left(samples, moment, key=itemgetter(0)) for moment in (start, end)))
            kept = samples[inside] if phase in phases.IN_STEP else []
            samples[inside] = [(at, seconds, _in_phase(place, phase)) for at, seconds, place in kept]
        labels.clear()
        labels.extend(later)
        return samples


def _in_phase(place: Place | None, phase: str) -> Place | None:
    if place is None or phase not in _OWN_PHASES:
        return None
    return place if place is UNPLACED else place._replace(phase=phase)


def hot_lines(sampled: Stretch, on_device: Mapping[str, float] | None = None) -> list[HotLine]:
    """Largest first. `on_device`: for a run on an accelerator, its seconds by phase."""
    if sampled.seconds < thresholds.HOT_LINES_MIN_SECONDS:
        return []
    found = [HotLine(place, seconds / sampled.seconds) for place, seconds in sampled.by_place.items()]
    found = found if on_device is None else _as_the_device_saw(found, on_device)
    shown = (each for each in found if each.share >= thresholds.HOT_LINE_LEAST_SHARE and each.place != UNPLACED)
    return sorted(shown, key=lambda each: -each.share)[:_MOST_SHOWN]


def _as_the_device_saw(found: list[HotLine], by_phase: Mapping[str, float]) -> list[HotLine]:
    """Host time costs nothing while the device has work. A line is kept if the device's times pin its share down."""
    if not by_phase.get("backward"):
        return []
    whole, kept = sum(by_phase.get(phase, 0.0) for phase in (*phases.IN_STEP, "other")), []
    for place, share in found:
        lost = by_phase.get(place.phase, 0.0) / whole
        least = lost - sum(each.share for each in found if each.place.phase == place.phase and each.place != place)
        if (most := min(share, lost)) - max(0.0, least) <= thresholds.HOT_LINE_TOLERANCE:
            kept.append(HotLine(place, most))
    return kept
