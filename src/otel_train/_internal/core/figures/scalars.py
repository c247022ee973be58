"""Logged numbers: the latest of each name, or its reduction over an epoch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from otel_train._internal.core.figures.curves import Curves, Point
from otel_train._internal.core.saves.worth import BestSaves
from otel_train._internal.schema.curve_names import validation_order
from otel_train._internal.util.diagnostics import printable, warn_once

MAX_NAMES = 200
_SPARE_NAMES = 20  # for validation scores past that; and as many again for those that outrank all before them
_MAX_REFUSED = 10_000


def _keeping_nan(choose: Callable[[float, float], float]) -> Callable[[float, float], float]:
    return lambda first, second: math.nan if math.isnan(first) or math.isnan(second) else choose(first, second)


REDUCTIONS: dict[str, Callable[[float, float], float]] = {
    "mean": operator.add,
    "sum": operator.add,
    "min": _keeping_nan(min),
    "max": _keeping_nan(max),
    "last": lambda _, latest: latest,
}


class Scalars:
    def __init__(self, curves: Curves) -> None:
        self.latest: dict[str, float] = {}
        self.best_saves = BestSaves()
        self._curves = curves
        self._refused: set[str] = set()
        self._labels: dict[str, tuple[str, str]] = {}  # as an attribute, and as a curve
        self._open: dict[tuple[str, str], tuple[str, Point, int]] = {}  # reduction, result so far, count

    def add(self, name: str, curve: str, point: Point, reduction: str | None) -> None:
        labels = self._labels.get(curve)
        if labels is None:
            if curve in self._refused or not self._has_room_for(curve):
                return
            labels = self._labels[curve] = printable(name), printable(curve)
        if reduction is None:
            self._set(labels, point)
        elif (so_far := self._open.get(labels)) and so_far[0] == reduction:
            self._open[labels] = reduction, (*point[:2], REDUCTIONS[reduction](so_far[1][2], point[2])), so_far[2] + 1
        else:
            self._open[labels] = reduction, point, 1

    def reduce(self) -> dict[str, float]:
        """Close the open reductions, and make their results the latest values."""
        results = {}
        for labels, (reduction, (steps, at, value), count) in self._open.items():
            results[labels[0]] = value / count if reduction == "mean" else value
            self._set(labels, (steps, at, results[labels[0]]))
        self._open.clear()
        return results

    def _has_room_for(self, name: str) -> bool:
        if (over := len(self._labels) - MAX_NAMES) < 0:
            return True
        if (order := validation_order(name)) is not None and over < 2 * _SPARE_NAMES:
            others = filter(None, map(validation_order, self._labels))
            if over < _SPARE_NAMES or all(order[:-1] < other[:-1] for other in others):
                return True
        if len(self._refused) < _MAX_REFUSED:
            self._refused.add(name)
        warn_once(f"log() keeps {MAX_NAMES} names, and then only validation scores; skipping {name!r}", "names")
        return False

    def _set(self, labels: tuple[str, str], point: Point) -> None:
        self.latest[labels[0]] = point[2]
        if validation_order(curve := labels[1]) is None:
            self._curves.add(curve, point)
        else:
            self.best_saves.add_value(curve, point[0], point[2], self._curves.add_validation(curve, point))
