"""A run's logged values over its steps. Each value is that of one rank."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.logged import WHEN, values_in
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import curve_names
from otel_train._internal.schema.curve_names import LOSS, of_means
from otel_train._internal.schema.record_format import CurvePoint, Extremes

_SMOOTHING_SHARE, _LEAST_SMOOTHED_POINTS = 0.05, 10


class Curve(NamedTuple):
    steps: Array
    seconds: Array
    values: Array  # NaN where it was not finite
    is_whole: bool = False  # it has every value that was logged
    means: Curve | None = None  # of a thinned loss: each point is the exact mean since the point before
    of_batches: bool = False  # each value is the mean of an evaluation's batches

    def part(self, places: np.ndarray | slice) -> Curve:
        return self._replace(steps=self.steps[places], seconds=self.seconds[places], values=self.values[places])

    def between(self, after: float, until: float) -> Curve:
        inside = self.part((self.steps > after) & (self.steps <= until))
        return inside._replace(means=self.means and self.means.between(after, until))

    def later_by(self, seconds: float) -> Curve:
        return self._replace(seconds=self.seconds + seconds, means=self.means and self.means.later_by(seconds))

    def one_for_each_step(self) -> Curve:
        """Without the steps that have several values, such as those of two models."""
        steps, first = np.unique(self.steps, return_index=True)
        if len(steps) == len(self.steps):
            return self
        return self.part(first[np.minimum.reduceat(self.values, first) == np.maximum.reduceat(self.values, first)])

    def averageable(self) -> Curve:
        """Thinning keeps the extremes, whose mean is not that of all the values."""
        curve = self.means or self
        return curve.part(np.isfinite(curve.values))

    def smoothed(self) -> Curve:
        """Each value is the mean over the steps up to it: a twentieth of all, and at least ten points."""
        curve = self.averageable()
        if len(curve.steps) < 2 or not (span := curve.steps[-1] - self.steps[0]):
            return curve
        gap = 1.0 if self.means else span / (len(curve.steps) - 1)
        edges = np.append(min(self.steps[0], curve.steps[0]) - gap, curve.steps)
        width = min(max(_SMOOTHING_SHARE * (span + gap), _LEAST_SMOOTHED_POINTS * gap), span + gap)
        ends = curve.part(curve.steps >= edges[0] + width - 1e-6)
        with np.errstate(all="ignore"):
            areas = np.append(0.0, np.cumsum(curve.values * np.diff(edges)))
            means = (np.interp(ends.steps, edges, areas) - np.interp(ends.steps - width, edges, areas)) / width
        return ends._replace(values=means)


@dataclass(frozen=True)
class Scalar:
    """The fields are keys of `--json`, so they can't be renamed."""

    last: float | None
    last_step: int
    min: float | None
    min_step: int | None
    max: float | None
    max_step: int | None
    rank: int
    exact: bool  # False in a record with no curves, which has only samples of each value
    points: int
    mean_of_batches: bool

    def best(self, mode: curve_names.Mode | None) -> tuple[float | None, int | None]:
        return {"min": (self.min, self.min_step), "max": (self.max, self.max_step), None: (None, None)}[mode]


def joined(parts: Sequence[Curve]) -> Curve:
    """Of curves that follow one another."""

    def end_to_end(curves: Sequence[Curve]) -> Curve:
        steps, seconds, values = (np.concatenate(column) for column in zip(*(c[:3] for c in curves), strict=True))
        return Curve(steps, seconds, values, all(c.is_whole for c in curves), None, any(c.of_batches for c in curves))

    means = end_to_end([each.means or each for each in parts]) if any(each.means for each in parts) else None
    return end_to_end(parts)._replace(means=means)


def scalars(run: RecordedRun, latest_only: bool = False) -> dict[str, Scalar]:
    """From each rank's last reading where that will do. `latest_only`: a record with no curves gives none."""
    ranks, found = sources(run, latest_only), {}
    extremes = {rank: _extremes(rank) for rank in set(ranks.values())}
    for name, rank in ranks.items():
        known = extremes[rank]
        stored = of_means(name) if name != LOSS and of_means(name) in known else name
        later = [point for line in rank.later_curves for point in line.points.get(stored, ())]
        is_vouched_for = rank.reading and rank.reading.has_means and len({p[0] for p in later}) == len(later)
        if not rank.has_curves or (curve_names.validation_order(name) and not is_vouched_for):
            if curve := _curve(rank, name, known):
                found[name] = scalar_of(curve, rank)
        elif points := _outside_the_curve(rank, stored, known, later) + later:
            count = len(later) + (known[stored].points if stored in known else 0)
            found[name] = _scalar(points, rank, count, stored != name)
    return found


def curves(run: RecordedRun, names: Collection[str] | None = None) -> dict[str, Curve]:
    ranks = {name: rank for name, rank in sources(run).items() if names is None or name in names}
    extremes = {rank: _extremes(rank) for rank in set(ranks.values())}
    found = {name: _curve(rank, name, extremes[rank]) for name, rank in ranks.items()}
    return {name: curve for name, curve in found.items() if curve}


def curve_of(run: RecordedRun, name: str) -> Curve | None:
    return curves(run, [name]).get(name)


def sources(run: RecordedRun, latest_only: bool = False) -> dict[str, Rank]:
    """The lowest rank that has each name. Ranks keep different points, so their curves can't be averaged."""
    found: dict[str, Rank] = {}
    for rank in run.ranks:
        if rank.has_curves:
            names = [*rank.curve_names, *(name for line in rank.later_curves for name in line.points)]
        elif latest_only or not (rank is run.lead or _sampled(rank).keys() - found.keys()):
            continue
        else:
            names = rank.logged().names()
        found |= {name: rank for name in names if name not in found and not curve_names.holds_means(name)}
    return found


def scalar_of(curve: Curve, rank: Rank) -> Scalar:
    finite = np.flatnonzero(np.isfinite(curve.values))
    ends = [finite[curve.values[finite].argmin()], finite[curve.values[finite].argmax()]] if finite.size else []
    rows = ((curve.steps[at], curve.seconds[at], float(curve.values[at])) for at in (*ends, -1))
    points = [(int(step), float(seconds), None if math.isnan(value) else value) for step, seconds, value in rows]
    return _scalar(points, rank, len(curve.steps), curve.of_batches)


def _curve(rank: Rank, name: str, known: dict[str, Extremes]) -> Curve | None:
    means = _as_stored(rank, of_means(name), known)
    if means and name != LOSS:
        return means._replace(of_batches=True)
    if (curve := _as_stored(rank, name, known)) is None or (name == LOSS and curve.is_whole):
        return curve
    return _by_evaluation(curve) if curve_names.validation_order(name) else curve._replace(means=means)


def _as_stored(rank: Rank, name: str, known: dict[str, Extremes]) -> Curve | None:
    points = rank.logged().points(name)
    last: list[CurvePoint] = [(int(step), at, value) for step, at, value in points[-1:].tolist()]
    for step, at, value in dict.fromkeys(_outside_the_curve(rank, name, known, last)):
        there = points[points[:, 0] == step, 2]
        is_there = np.isnan(there).any() if value is None else (there == value).any()
        if not is_there:
            points = np.concatenate([points, np.array([(step, at, value)], dtype=float)])
    if not len(points):
        return None
    steps, seconds, values = points[np.lexsort((points[:, 1], points[:, 0]))].T
    later = sum(len(line.points.get(name, ())) for line in rank.later_curves)
    return Curve(steps, seconds, values, name in known and len(steps) >= known[name].points + later)


def _outside_the_curve(rank: Rank, name: str, known: dict[str, Extremes], later: list[CurvePoint]) -> list[CurvePoint]:
    """Points that the curve's lines may lack: those of a stretch that was still open, or of lines that are lost."""
    if (ends := known.get(name)) is None:
        return []
    points, latest = [each for each in (ends.lowest, ends.highest) if each], rank.latest
    is_under_way = curve_names.holds_means(name) and rank.end is None and ends.last[0] >= latest.step
    is_outdated = curve_names.holds_means(name) and bool(later) and later[-1][0] >= ends.last[0]
    if not (is_outdated or (is_under_way and points)):  # the mean of an evaluation's first batches may be luck
        points.append(ends.last)
    if name == LOSS and rank.end is None and latest.loss is not None:
        step, _, value = max([ends.last, *later[-1:]], key=WHEN)
        if latest.step > step and (value is None or not math.isclose(latest.loss, value, rel_tol=1e-5)):
            points.append((latest.step, latest.time, latest.loss))
    return points


def _by_evaluation(curve: Curve) -> Curve | None:
    """For a record with no curve of means. None if it is of batches, and their means are lost to the thinning."""
    steps, first, counts = np.unique(curve.steps, return_index=True, return_counts=True)
    if not (curve_names.are_batches(int(counts[0]), True) or curve_names.are_batches(int(counts.max()), False)):
        return curve
    if not curve.is_whole:
        return None
    means = np.add.reduceat(curve.values, first) / counts
    return Curve(steps, curve.seconds[first + counts - 1], means, True, None, True)


def _extremes(rank: Rank) -> dict[str, Extremes]:
    return (reading.extremes or {}) if (reading := rank.whole_reading()) else {}


def _sampled(rank: Rank) -> dict[str, float | None]:
    values = values_in(rank.reading) if rank.reading else {}
    return values if rank.latest.loss is None else values | {LOSS: rank.latest.loss}


def _scalar(points: list[CurvePoint], rank: Rank, count: int, of_batches: bool) -> Scalar:
    last_step, _, last = sorted(points, key=WHEN)[-1]
    finite = [(value, step) for step, _, value in points if value is not None]
    low, low_step = min(finite, default=(None, None))
    high, high_step = max(finite, key=lambda each: (each[0], -each[1])) if finite else (None, None)
    return Scalar(last, last_step, low, low_step, high, high_step, rank.number, rank.has_curves, count, of_batches)
