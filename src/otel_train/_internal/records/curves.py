"""A run's logged values over its steps, and its epochs and evaluations. Each value is that of one rank."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.lines import Lines
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, curve_names
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.record_format import CurvePoint

_WHEN = itemgetter(0, 1)


class Curve(NamedTuple):
    steps: Array
    seconds: Array
    values: Array  # NaN where it was not finite
    is_whole: bool = False  # it has every value that was logged

    def one_for_each_step(self) -> Curve:
        """Without the steps that have several values: those are of single batches, or of several data sets."""
        steps, first = np.unique(self.steps, return_index=True)
        if len(steps) == len(self.steps):
            return self
        kept = first[np.minimum.reduceat(self.values, first) == np.maximum.reduceat(self.values, first)]
        return Curve(self.steps[kept], self.seconds[kept], self.values[kept], self.is_whole)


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

    def best(self, mode: curve_names.Mode | None) -> tuple[float | None, int | None]:
        return {"min": (self.min, self.min_step), "max": (self.max, self.max_step), None: (None, None)}[mode]


class Values:
    """Reads a rank's file once more if its curves are asked for, so that those of the other ranks take no memory."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._history = functools.cache(_History)

    def scalars(self, latest_only: bool = False) -> dict[str, Scalar]:
        """`latest_only`: an old record is not read for its samples, and so gives none."""
        ranks, found = self._ranks(latest_only), {}
        extremes = {rank: _extremes(rank) for rank in set(ranks.values())}
        for name, rank in ranks.items():
            if _has_curves(rank):
                points = _points_of(extremes[rank].get(name))
                points += [point for line in rank.later_curves for point in line.points.get(name, ())]
            else:
                points = self._history(rank).read().samples[name]
            if points:
                found[name] = _scalar(points, rank)
        return found

    def curves(self) -> dict[str, Curve]:
        ranks, found = self._ranks(latest_only=False), {}
        histories = {rank: self._history(rank).read() for rank in set(ranks.values())}
        extremes = {rank: _extremes(rank) for rank in histories}
        for name, rank in ranks.items():
            logged = extremes[rank].get(name)
            points = (histories[rank].points if _has_curves(rank) else histories[rank].samples)[name]
            # Those of a stretch that was still open, or of lines that are lost.
            points = sorted(points + sorted(set(_points_of(logged)).difference(points), key=_WHEN), key=_WHEN)
            if points:
                steps, seconds, values = np.array(points, dtype=float).T
                found[name] = Curve(steps, seconds, values, logged is not None and len(points) >= logged.points)
        return found

    def epochs(self) -> list[lines.Epoch]:
        return self._history(self._run.lead).read().epochs

    def evaluations(self) -> list[lines.Evaluation]:
        return self._history(self._run.lead).read().evaluations

    def _ranks(self, latest_only: bool) -> dict[str, Rank]:
        """The lowest that has each name. Ranks keep different points, so their curves can't be averaged."""
        found: dict[str, Rank] = {}
        for rank in self._run.ranks:
            if _has_curves(rank):
                names = [*rank.curve_names, *(name for line in rank.later_curves for name in line.points)]
            elif latest_only or not (rank is self._run.lead or _sampled(rank).keys() - found.keys()):
                continue
            else:
                names = list(self._history(rank).read().samples)
            found |= {name: rank for name in names if name not in found}
        return found


class _History:
    def __init__(self, rank: Rank) -> None:
        self.points: defaultdict[str, list[CurvePoint]] = defaultdict(list)
        self.samples: defaultdict[str, list[CurvePoint]] = defaultdict(list)  # of a record with no curves
        self.epochs: list[lines.Epoch] = []
        self.evaluations: list[lines.Evaluation] = []
        self._rank, self._lines = rank, Lines(rank.path)
        self._step = rank.start_step
        self._losses: dict[int, CurvePoint] = {}

    def read(self) -> _History:
        is_old = not _has_curves(self._rank)
        for line in (line for batch in self._lines.unread() for line in batch):
            if type(line) is lines.Curves:
                for name, points in line.points.items():
                    self.points[name] += points
            elif type(line) is lines.Evaluation:
                self.evaluations.append(line)
            elif type(line) is lines.Epoch:
                self.epochs.append(line)
            if is_old:
                self._sample(line)
        if self._losses:
            self.samples[curve_names.LOSS] = sorted(self._losses.values(), key=_WHEN)
        return self

    def _sample(self, line: lines.Line) -> None:
        if isinstance(line, lines.Progress):
            self._step = max(self._step, line.step)
            if line.loss is not None:
                self._losses.setdefault(line.step, (line.step, line.time, line.loss))
        elif isinstance(line, lines.Step) and not line.error:
            self._step = max(self._step, line.number)
            if line.loss is not None or line.nonfinite:
                self._losses[line.number] = line.number, line.end, line.loss
        elif isinstance(line, lines.Epoch):
            step = self._rank.start_step + sum(each.steps for each in self.epochs)
            is_counted = line.number == len(self.epochs)  # none is left out
            self._add({curve_names.of_logged(k): v for k, v in line.scalars.items()}, line.end, step * is_counted)
        elif isinstance(line, lines.Reading):
            self._add(_values_in(line), line.time)

    def _add(self, values: dict[str, float | None], time: float, step: int = 0) -> None:
        """A reading repeats a value until the next is logged."""
        for name, value in values.items():
            before = self.samples[name][-1][2] if self.samples[name] else None
            if value is not None and (before is None or abs(value - before) > 1e-6 * abs(value)):
                self.samples[name].append((step or self._step, time, value))


def _has_curves(rank: Rank) -> bool:
    return bool(rank.later_curves) or (rank.reading is not None and rank.reading.extremes is not None)


def _extremes(rank: Rank) -> dict[str, lines.Extremes]:
    return (reading.extremes or {}) if (reading := rank.whole_reading()) else {}


def _points_of(known: lines.Extremes | None) -> list[CurvePoint]:
    return list(filter(None, (known.lowest, known.highest, known.last))) if known else []


def _sampled(rank: Rank) -> dict[str, float | None]:
    values = _values_in(rank.reading) if rank.reading else {}
    return values if rank.latest.loss is None else values | {curve_names.LOSS: rank.latest.loss}


def _values_in(reading: lines.Reading) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for metric, value, attributes in reading.points:
        if metric == catalog.SCALAR.name:
            found[curve_names.of_logged(str(attributes.get(catalog.SCALAR_NAME)))] = value
        elif metric == catalog.GRADIENT_NORM.name:
            found[curve_names.GRADIENT_NORM] = value
        elif metric == catalog.LEARNING_RATE.name and not any(attributes.values()):
            found[curve_names.LEARNING_RATE] = value
    return found


def _scalar(points: list[CurvePoint], rank: Rank) -> Scalar:
    last_step, _, last = sorted(points, key=_WHEN)[-1]
    finite = [(value, step) for step, _, value in points if value is not None]
    low, low_step = min(finite, default=(None, None))
    high, high_step = max(finite, key=lambda each: (each[0], -each[1])) if finite else (None, None)
    return Scalar(last, last_step, low, low_step, high, high_step, rank.number, _has_curves(rank))
