"""Every value's history, thinned so that each stretch keeps its lowest and its highest point."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from otel_train._internal.schema.curve_names import GRADIENT_NORM, LEARNING_RATE, LOSS, OWN, are_batches, of_means
from otel_train._internal.util.rate_limit import RateLimit

Point: TypeAlias = tuple[int, float, float]  # steps since the run began, time, value

ALWAYS_KEPT = 300
# A stretch is this part of the points so far, so the points that are kept grow with the logarithm of all.
_FINEST, _COARSEST = 500, 4
_SHARED = 2000  # among the logged names that have more points than are always kept
_BUDGET = 2_000_000, 1.0  # for the logged names: bytes, and bytes a second
_POINT_BYTES = 36
_MEANS, _LEAST_IN_MEAN = 200, 10  # a mean of the loss is of that part of the points so far, and of at least so many
_value = itemgetter(2)


class Extremes(NamedTuple):
    last: Point
    lowest: Point | None  # of the finite ones
    highest: Point | None
    points: int


class _Curve:
    def __init__(self, name: str, owner: Curves) -> None:
        self.name, self._owner = name, owner
        self.count = 0  # in the stretches that are closed
        self.kept: list[Point] = []  # that the sinks have yet to get
        self.last: Point | None = None
        self.lowest: Point | None = None
        self.highest: Point | None = None
        self._open(1)

    def _open(self, size: int) -> None:
        self._size = self._left = size
        self._floor, self._ceiling = math.inf, -math.inf
        self._low: Point | None = None
        self._high: Point | None = None
        self._bad: Point | None = None

    def add(self, point: Point) -> None:
        self.last = point
        if not self._floor <= point[2] <= self._ceiling:
            self._widen(point)
        self._left -= 1
        if not self._left:
            self.close()

    def extend(self, first_step: int, times: Sequence[float], values: Sequence[float]) -> None:
        """As `add`, for finite values of one of our own curves. Only the points that are kept are made."""
        start = 0
        while start < len(values):
            size = self._size
            whole = (len(values) - start) // size if self._left == size else 0
            whole = min(whole, self._owner.stretches_of_this_size(self.count, size))
            end = start + whole * size if whole else min(len(values), start + self._left)
            points = [(first_step + at, times[at], values[at]) for at in _extreme_places(values, start, end, size)]
            self._widen(min(points, key=_value))
            self._widen(max(points, key=_value))
            self._left, start = self._left - (end - start), end
            if whole:
                self.kept += points
                self.count += whole * size
                self._open(self._owner.next_stretch(self, points))
            elif not self._left:
                self.close()
        self.last = first_step + start - 1, times[start - 1], values[-1]

    def _widen(self, point: Point) -> None:
        if not math.isfinite(value := point[2]):
            self._bad = self._bad or point
            return
        if value < self._floor:
            self._low, self._floor = point, value
            if self.lowest is None or value < self.lowest[2]:
                self.lowest = point
        if value > self._ceiling:
            self._high, self._ceiling = point, value
            if self.highest is None or value > self.highest[2]:
                self.highest = point

    def close(self) -> None:
        points = sorted(filter(None, {self._low, self._high, self._bad}))
        self.kept += points
        self.count += self._size - self._left
        self._open(self._owner.next_stretch(self, points))

    def extremes(self) -> Extremes | None:
        return self.last and Extremes(self.last, self.lowest, self.highest, self.count + self._size - self._left)


class _Loss(_Curve):
    """Also gives the mean of the losses since it was last asked."""

    def __init__(self, owner: Curves) -> None:
        super().__init__(LOSS, owner)
        self._sum, self._summed = 0.0, 0

    def add(self, point: Point) -> None:
        self._sum += point[2]
        self._summed += 1
        super().add(point)

    def extend(self, first_step: int, times: Sequence[float], values: Sequence[float]) -> None:
        self._sum += sum(values)
        self._summed += len(values)
        super().extend(first_step, times, values)

    def take_mean(self, at_end: bool) -> list[Point]:
        if not at_end and self._summed < max(_LEAST_IN_MEAN, self.count / _MEANS):
            return []
        total, count, self._sum, self._summed = self._sum, self._summed, 0.0, 0
        return [(*self.last[:2], total / count)] if self.last and count else []


class _Evaluations(_Curve):
    """A validation score's mean at each step. It is handed on only once the score is seen to be logged by the batch."""

    def __init__(self, name: str, owner: Curves) -> None:
        super().__init__(of_means(name), owner)
        self.is_by_batch = False
        self._open_mean: Point | None = None
        self._sum, self._batches = 0.0, 0

    def add_value(self, point: Point) -> float | None:
        if self._open_mean and self._open_mean[0] != point[0]:
            self.settle()
        self._sum, self._batches = self._sum + point[2], self._batches + 1
        self._open_mean = *point[:2], self._sum / self._batches
        self.is_by_batch = self.is_by_batch or are_batches(self._batches, self.last is None)
        return self._open_mean[2] if self.is_by_batch else None

    def settle(self, before: float = math.inf) -> None:
        if self._open_mean and self._open_mean[0] < before:
            self.add(self._open_mean)
            self._open_mean, self._sum, self._batches = None, 0.0, 0

    def extremes(self) -> Extremes | None:
        settled = super().extremes()
        if (mean := self._open_mean) is None:
            return settled
        return Extremes(mean, self.lowest, self.highest, (settled.points if settled else 0) + 1)


class Curves:
    def __init__(self) -> None:
        self.detail = 1.0  # lower on most ranks of a big job
        self._loss = _Loss(self)
        self._curves = {name: self._loss if name == LOSS else _Curve(name, self) for name in OWN}
        self._evaluations: dict[str, _Evaluations] = {}
        self._busy: set[str] = set()
        self._budget = RateLimit(*_BUDGET)
        self.add_loss = self._curves[LOSS].add
        self.add_learning_rate = self._curves[LEARNING_RATE].add
        self.add_gradient_norm = self._curves[GRADIENT_NORM].add

    def add(self, name: str, point: Point) -> None:
        if (curve := self._curves.get(name)) is None:
            curve = self._curves[name] = _Curve(name, self)
        curve.add(point)

    def add_validation(self, name: str, point: Point) -> float | None:
        """Gives the evaluation's mean so far, if the score is logged for each batch."""
        self.add(name, point)
        if (means := self._evaluations.get(name)) is None:
            means = self._evaluations[name] = _Evaluations(name, self)
        if (mean := means.add_value(point)) is not None:
            self._curves[means.name] = means
        return mean

    def extend(self, name: str, first_step: int, times: Sequence[float], values: Sequence[float]) -> None:
        self._curves[name].extend(first_step, times, values)

    def stretches_of_this_size(self, count: int, size: int) -> int:
        """Of one of our own curves that has that many points: how many follow before `next_stretch` gives more."""
        grows_at = max(ALWAYS_KEPT, (size + 1) * max(_COARSEST, _FINEST * self.detail))
        return max(1, math.ceil((grows_at - count) / size))

    def next_stretch(self, curve: _Curve, kept: list[Point]) -> int:
        """How many points it is to have."""
        parts = _FINEST
        is_logged = curve.name not in OWN and curve.name in self._curves
        if is_logged and kept:
            self._budget.spend(len(curve.name) + _POINT_BYTES * len(kept))
            if not self._budget.has_room(kept[-1][1]):
                return curve.count // _COARSEST + 1
        if curve.count < ALWAYS_KEPT:
            return 1
        if is_logged:
            self._busy.add(curve.name)
            parts = min(parts, _SHARED // len(self._busy))
        return max(1, int(curve.count / max(_COARSEST, parts * self.detail)))

    def take(self, at_end: bool) -> dict[str, list[Point]]:
        """The points that have been kept since this was last called."""
        taken = {}
        for means in self._evaluations.values():
            means.settle(math.inf if at_end else self._loss.last[0] if self._loss.last else 0)
        for name, curve in self._curves.items():
            if at_end:
                curve.close()
            if curve.kept:
                taken[name], curve.kept = curve.kept, []
        if mean := self._loss.take_mean(at_end):
            taken[of_means(LOSS)] = mean
        return taken

    def extremes(self) -> dict[str, Extremes]:
        return {name: found for name, curve in self._curves.items() if (found := curve.extremes())}


def _extreme_places(values: Sequence[float], start: int, end: int, size: int) -> Iterable[int]:
    """Of the lowest and the highest value in each stretch of that size."""
    part = values[start:end]
    if size == 1 or part.count(part[0]) == len(part):
        return range(start, end, size)
    stretches = [part[at : at + size] for at in range(0, len(part), size)]
    places = zip(range(start, end, size), stretches, map(min, stretches), map(max, stretches), strict=True)
    return sorted({at + stretch.index(each) for at, stretch, low, high in places for each in (low, high)})
