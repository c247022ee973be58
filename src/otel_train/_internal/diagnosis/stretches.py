"""Finds the stretch of a run in which a rank's work took longer than its peers'. Arrays are ranks by windows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.schema import thresholds

_MAX_GAIN = 3.0  # times the limit: so that one very slow window does not outweigh a long stretch


class Stretch(NamedTuple):
    row: int
    windows: slice
    lost: float  # seconds


def quick_rows(own: Array) -> list[int]:
    """The ranks that the others are compared with. They are still healthy when many are slow."""
    return [int(row) for row in np.argsort(own.sum(axis=1))[: max(1, int(len(own) * thresholds.STRAGGLER_BASELINE))]]


def slow_stretches(own: Array, cpu_wait: Array, seconds: Array, steps: Array, limit: float) -> list[Stretch]:
    """`seconds` and `steps` are the windows' own. `limit` is the share of those seconds that counts as slow."""
    quick = quick_rows(own)
    # On a crowded machine the scheduler favours some ranks. That is the machine's fault, and has a check of its own.
    unfair = np.maximum(cpu_wait - np.median(cpu_wait[quick], axis=0), 0)
    excess = own - np.median(own[quick], axis=0) - unfair
    per_step = own[quick] / steps
    noise = thresholds.MAD_TO_SIGMA * float(
        np.median(np.abs(np.diff(per_step)) * np.sqrt(steps[1:]))
    )  # of two ranks' steps
    weights = np.minimum(seconds, 5 * np.median(seconds / steps) * steps)
    gains = (np.minimum(excess / seconds, _MAX_GAIN * limit) - limit / 2) * weights
    sums = np.concatenate([np.zeros((len(own), 1)), np.cumsum(gains, axis=1)], axis=1)
    ends = np.argmax(sums - np.minimum.accumulate(sums, axis=1), axis=1)
    found = []
    for row, end in enumerate(ends.tolist()):
        windows = slice(int(np.argmin(sums[row, : end + 1])), end)
        if end - windows.start < thresholds.STRAGGLER_MIN_WINDOWS:
            continue
        kept = windows.start + np.argsort(excess[row, windows])[: -thresholds.STRAGGLER_HICCUPS]
        lost, count = float(excess[row, kept].sum()), float(steps[kept].sum())
        least = max(
            limit * seconds[kept].sum(),
            thresholds.STRAGGLER_MIN_SECONDS * count,
            thresholds.STRAGGLER_NOISE_FACTOR * noise * count**0.5,
            thresholds.STRAGGLER_MIN_LOST_SECONDS * (steps[windows].sum() < 0.75 * steps.sum()),
        )
        if lost > least:
            found.append(Stretch(row, windows, float((excess + unfair)[row, windows].sum())))
    return found
