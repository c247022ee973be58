"""Logged numbers: the latest of each name, or its reduction over an epoch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from otel_train._internal.util.diagnostics import printable, warn_once

MAX_NAMES = 200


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
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._labels: dict[str, str] = {}
        self._open: dict[str, tuple[str, float, int]] = {}  # reduction, value so far, count

    def add(self, name: str, value: float, reduction: str | None) -> None:
        label = self._labels.get(name)
        if label is None:
            if len(self._labels) >= MAX_NAMES:
                warn_once(f"log() keeps {MAX_NAMES} distinct names; skipping {name!r} and later ones", "names")
                return
            label = self._labels[name] = printable(name)
        if reduction is None:
            self.latest[label] = value
        elif (so_far := self._open.get(label)) and so_far[0] == reduction:
            self._open[label] = (reduction, REDUCTIONS[reduction](so_far[1], value), so_far[2] + 1)
        else:
            self._open[label] = (reduction, value, 1)

    def reduce(self) -> dict[str, float]:
        """Close the open reductions, and make their results the latest values."""
        results = {
            label: value / count if reduction == "mean" else value
            for label, (reduction, value, count) in self._open.items()
        }
        self._open.clear()
        self.latest.update(results)
        return results
