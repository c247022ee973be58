"""Finds where validation has turned for the worse while the training loss goes on falling."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.curves import Curve
from otel_train._internal.schema import thresholds
from otel_train._internal.schema.curve_names import Mode

_LATEST = 3  # evaluations
_LEAST_VALUES = 4
_STANDARD_ERRORS = 3.5


@dataclass(frozen=True)
class Overfitting:
    """The fields are keys of `--json`, so they can't be renamed."""

    metric: str
    best: float
    best_step: int
    last: float
    last_step: int
    loss_at_best: float  # each a median over the steps near it
    loss_at_last: float


def overfitting(metric: str, mode: Mode, validation: Curve, training: Curve) -> Overfitting | None:
    validation = validation.one_for_each_step()
    steps, values = validation.steps, validation.values * (1 if mode == "min" else -1)
    if len(values) < _LEAST_VALUES or not np.isfinite(values).all():
        return None
    best = int(np.argmin(values))
    if len(after := values[best + 1 :]) < 2:
        return None
    rise = after[-_LATEST:] - values[best]
    # The best of many values is also the luckiest, by about this many standard deviations.
    luck = np.sqrt(2 * np.log(len(values)))
    margin = max(thresholds.OVERFITTING_SHARE * abs(values[best]), (luck + 2) * _noise(values))
    if rise.min() <= margin / 4 or rise[-2:].mean() <= margin:
        return None
    width = max((steps[-1] - steps[best]) / 4, 1.0)
    then, now = (_near(training, step, width) for step in (steps[best], steps[-1]))
    if not (then.size and now.size and np.isfinite(now).all()):
        return None
    doubt = _STANDARD_ERRORS * np.hypot(*(np.std(each) / np.sqrt(each.size) for each in (then, now)))
    before, since = float(np.median(then)), float(np.median(now))
    if not before - since > max(thresholds.OVERFITTING_SHARE * abs(before), doubt):
        return None
    shown = validation.values.tolist()
    return Overfitting(metric, shown[best], int(steps[best]), shown[-1], int(steps[-1]), before, since)


def _noise(values: Array) -> float:
    """From the third differences, which leave out a smooth fall and rise."""
    return float(thresholds.MAD_TO_SIGMA * np.median(np.abs(np.diff(values, 3))) / np.sqrt(20))


def _near(curve: Curve, step: float, width: float) -> Array:
    found: Array = curve.values[np.abs(curve.steps - step) <= width]
    return found
