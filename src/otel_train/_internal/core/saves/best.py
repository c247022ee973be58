"""The saves of the step with the best validation score, which a record keeps however many others it leaves out."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.core.saves.good import is_good
from otel_train._internal.schema import curve_names

_MAX_SCORES, _MAX_FILES = 4, 4
_order = functools.lru_cache(512)(curve_names.validation_order)


class BestSave(NamedTuple):
    value: float
    files: list[Checkpoint]


class BestSaves:
    """A script may save before or after it logs the step's score."""

    def __init__(self) -> None:
        self._settled: dict[str, BestSave] = {}
        self._steps = -1
        self._values: dict[str, float] = {}
        self._files: list[Checkpoint] = []

    def add_value(self, name: str, steps: int, value: float) -> None:
        if _order(name) is not None:
            self._move_to(steps)
            # Several values in one step are those of single batches.
            self._values[name] = value if self._values.get(name, value) == value else math.nan

    def add_save(self, steps: int, save: Checkpoint) -> None:
        self._move_to(steps)
        if is_good(save) and save.holds_weights is not False and len(self._files) < _MAX_FILES:
            self._files.append(save)

    def by_score(self) -> dict[str, BestSave]:
        found = dict(self._settled)
        for name, value in self._values.items() if self._files else ():
            sign = 1 if curve_names.better(name) == "min" else -1
            if math.isfinite(value) and (name not in found or value * sign < found[name].value * sign):
                found[name] = BestSave(value, self._files.copy())
        return {name: found[name] for name in sorted(found, key=lambda each: _order(each) or ())[:_MAX_SCORES]}

    def _move_to(self, steps: int) -> None:
        if steps != self._steps:
            if self._files and self._values:
                self._settled = self.by_score()
            self._steps, self._values, self._files = steps, {}, []
