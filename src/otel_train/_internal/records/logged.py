"""One rank's curves, epochs and evaluations. They are read apart from the rest, since few ranks' are ever needed."""

from __future__ import annotations

from collections import defaultdict
from operator import itemgetter

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.lines import Lines
from otel_train._internal.schema import catalog, curve_names
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.record_format import CurvePoint

WHEN = itemgetter(0, 1)


class Logged:
    def __init__(self, file: Lines, start_step: int, has_curves: bool) -> None:
        """A record of the first release has no curves, and gives the samples that its other lines have."""
        self.epochs: list[lines.Epoch] = []
        self.evaluations: list[lines.Evaluation] = []
        self.has_curves = has_curves
        self._file, self._start_step, self._step = file, start_step, start_step
        self._packed: dict[str, Array] = {}
        self._unpacked: defaultdict[str, list[CurvePoint]] = defaultdict(list)
        self._sampled: dict[str, float] = {}
        self._losses: dict[int, CurvePoint] = {}

    def catch_up(self) -> None:
        for batch in self._file.unread("values" if self.has_curves else "whole"):
            for line in batch:
                if type(line) is lines.Curves:
                    for name, points in line.points.items():
                        self._unpacked[name] += points
                elif type(line) is lines.Evaluation:
                    self.evaluations.append(line)
                elif type(line) is lines.Epoch:
                    self.epochs.append(line)
                if not self.has_curves:
                    self._sample(line)
        if self._losses:
            self._unpacked[curve_names.LOSS] = sorted(self._losses.values(), key=WHEN)
            self._packed.pop(curve_names.LOSS, None)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._packed, *self._unpacked]))

    def points(self, name: str) -> Array:
        """A row of step, time and value for each. A value that was not finite is NaN."""
        known = self._packed.get(name, np.empty((0, 3)))
        if later := self._unpacked.pop(name, None):
            known = self._packed[name] = np.concatenate([known, np.array(later, dtype=float)])
        return known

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
            step = self._start_step + sum(each.steps for each in self.epochs)
            is_counted = line.number == len(self.epochs)  # none is left out
            self._add({curve_names.of_logged(k): v for k, v in line.scalars.items()}, line.end, step * is_counted)
        elif isinstance(line, lines.Reading):
            self._add(values_in(line), line.time)

    def _add(self, values: dict[str, float | None], time: float, step: int = 0) -> None:
        """A reading repeats a value until the next is logged."""
        for name, value in values.items():
            before = self._sampled.get(name)
            if value is not None and (before is None or abs(value - before) > 1e-6 * abs(value)):
                self._sampled[name] = value
                self._unpacked[name].append((step or self._step, time, value))


def values_in(reading: lines.Reading) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for metric, value, attributes in reading.points:
        if metric == catalog.SCALAR.name:
            found[curve_names.of_logged(str(attributes.get(catalog.SCALAR_NAME)))] = value
        elif metric == catalog.GRADIENT_NORM.name:
            found[curve_names.GRADIENT_NORM] = value
        elif metric == catalog.LEARNING_RATE.name and not any(attributes.values()):
            found[curve_names.LEARNING_RATE] = value
    return found
