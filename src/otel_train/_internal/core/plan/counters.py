"""Where the script's own counters, its schedules and progress bars, say that the run began and will end.

A counter may move with each batch, each step or each epoch. Which it is shows in the steps between its moves.
Steps here count from the start of this run.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from otel_train._internal.core.facts import LoopCounter
from otel_train._internal.schema.sources import option_in

_MAX_COUNTERS = 64
_MAX_EPOCHS = 2000  # a longer schedule that stands still is waiting for a warm-up, not for the epoch's end
_STEPS_TO_STAND_STILL = 2
_SLACK = 1e-6


class Plan(NamedTuple):
    last_step: int
    source: str


class EpochSpan(NamedTuple):
    """The epoch under way."""

    first_step: int  # steps before it
    steps: float
    batches: float | None = None

    @property
    def last_step(self) -> int:
        return self.first_step + math.ceil(self.steps - _SLACK)


class _Point(NamedTuple):
    step: int
    position: float


class _Track:
    def __init__(self, progress: LoopCounter, origin: _Point) -> None:
        self.progress, self.origin = progress, origin
        self.first: _Point | None = None  # each is the first move after that step
        self.latest = origin
        self.position = origin.position
        self.ended: int | None = None
        self.moves_in_first_step = 0

    @property
    def is_bar(self) -> bool:
        return self.progress.source == "progress_bar"

    @property
    def is_schedule(self) -> bool:
        return self.progress.source == "lr_schedule"

    def steps_per_move(self) -> float | None:
        first, latest, origin = self.first, self.latest, self.origin
        if first is None:
            return None
        if latest.position > first.position:
            return (latest.step - first.step) / (latest.position - first.position)
        moves, steps = self.position - origin.position, first.step - origin.step
        # Several moves in one step may be a skip to where a resumed run had got.
        return steps / moves if 0 < moves <= steps else None

    def last_step(self) -> int | None:
        rate, total, first = self.steps_per_move(), self.progress.total, self.first
        if rate is None or total is None or first is None:
            return None
        end = self.latest.step + (total - self.latest.position) * rate
        if not self.is_bar:
            return math.floor(end + _SLACK)
        moves_before_step = (first.position - self.origin.position) * rate == first.step - self.origin.step + 1
        return math.ceil(end - _SLACK) + moves_before_step


class Plans:
    def __init__(self) -> None:
        self._tracks: dict[LoopCounter, _Track] = {}
        self._bars_repeat = False  # training went on after a bar ended, so later bars are not the whole run either

    def begin(self, progress: LoopCounter, position: float, step: int) -> None:
        earlier = self._tracks.pop(progress, None)
        track = self._tracks[progress] = _Track(progress, _Point(step, position))
        track.moves_in_first_step = earlier.moves_in_first_step if earlier else 0
        if len(self._tracks) > _MAX_COUNTERS:
            del self._tracks[min(self._tracks.values(), key=lambda each: each.first is not None).progress]

    def move(self, progress: LoopCounter, position: float, step: int, in_first_step: bool) -> None:
        track = self._tracks.get(progress)
        if track is None or position < track.position:  # it began before this run, or was reset
            self._bars_repeat = self._bars_repeat or (track is not None and track.is_bar)
            self.begin(progress, position, step)
            return
        track.position = position
        track.moves_in_first_step += in_first_step
        if step > track.latest.step:
            track.latest = _Point(step, position)
            track.first = track.first or track.latest
        elif track.first is None:
            track.origin = track.latest = _Point(step, position)

    def end(self, progress: LoopCounter, step: int) -> None:
        if (track := self._tracks.get(progress)) is not None:
            self._drop_ended(step)
            track.ended = step
            if track.origin.step == step:
                del self._tracks[progress]

    def may_move(self) -> bool:
        """Whether a restored schedule has not moved yet."""
        return any(each.is_schedule and each.position > 0 and each.first is None for each in self._tracks.values())

    def steps_before(self, epoch: EpochSpan | None) -> int | None:
        """The steps before a resume. Call it after the first step, when a per-step schedule has moved once."""
        schedules = [track for track in self._tracks.values() if track.is_schedule]
        for track in schedules:
            if track.moves_in_first_step:
                return int(track.position // track.moves_in_first_step) - 1
        if schedules and epoch is not None and 0 < schedules[0].position <= _MAX_EPOCHS:
            return int(schedules[0].position) * (epoch.last_step - epoch.first_step)
        return None

    def read(self, steps: int, epoch: EpochSpan | None, since: float) -> tuple[list[Plan], EpochSpan | None]:
        """The plans, best first, and the epoch. Ignores loops older than the optimizer (`since`), as in a sweep."""
        self._drop_ended(steps)
        tracks = [each for each in self._tracks.values() if each.progress.began >= since or not each.progress.iterating]
        loops = [each for each in tracks if each.progress.iterating]
        ends: dict[_Track, int] = {}
        for track in tracks:  # a loop may run one step past the limit in its options
            if (end := track.last_step()) is None or end + bool(option_in(track.progress.source)) < steps:
                continue
            if track.is_bar and self._spans_an_epoch(track, epoch, loops):
                epoch = EpochSpan(track.origin.step, end - track.origin.step, track.progress.total)
            elif not (track.is_bar and self._bars_repeat and track.origin.step > 0):
                ends[track] = end
        if epoch is not None and not any(track.is_bar for track in ends):
            waiting = [*(each for each in tracks if not each.is_bar), *[t for t in loops if t.first is None][-1:]]
            ends.update({each: end for each in waiting if (end := _end_by_epochs(each, steps, epoch)) is not None})
        # A bar wins over a schedule, which may end before the loop does.
        best_first = sorted(ends, key=lambda track: (track.is_bar, ends[track]), reverse=True)
        plans = [Plan(ends[track], track.progress.source) for track in best_first]
        return plans, epoch if epoch is not None and epoch.last_step >= steps else None

    def _spans_an_epoch(self, bar: _Track, epoch: EpochSpan | None, loops: list[_Track]) -> bool:
        progress = bar.progress
        if (bar.steps_per_move() or 0) > 1 + _SLACK and progress.iterating:
            return False
        if epoch is not None and progress.total in (epoch.batches, math.floor(epoch.steps), math.ceil(epoch.steps)):
            return bar.origin.step == epoch.first_step and (bar.steps_per_move() or 0) <= 1 + _SLACK
        inside_another = any(outer.progress.began < progress.began for outer in loops)
        return progress.over_loader or inside_another or (self._bars_repeat and bar.origin.step > 0)

    def _drop_ended(self, steps: int) -> None:
        for track in [each for each in self._tracks.values() if each.ended is not None and each.ended < steps]:
            self._bars_repeat = self._bars_repeat or (track.is_bar and track.first is not None)
            del self._tracks[track.progress]


def _end_by_epochs(track: _Track, steps: int, epoch: EpochSpan) -> int | None:
    """The last step, if the counter has not moved in its first epoch and so probably counts epochs."""
    total, origin = track.progress.total, track.origin
    still = track.first is None and steps - origin.step >= _STEPS_TO_STAND_STILL
    if not still or total is None or total > _MAX_EPOCHS or epoch.first_step != origin.step or steps > epoch.last_step:
        return None
    epochs = int(total - origin.position)
    return origin.step + epochs * (epoch.last_step - epoch.first_step) if epochs > 0 else None
