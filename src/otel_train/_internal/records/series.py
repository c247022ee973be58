"""A run's speed and its GPUs' figures, as curves over its elapsed seconds. NaN is a gap."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_train._internal.core.figures.mfu import mfu
from otel_train._internal.records.arithmetic import across_ranks
from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog

_MAX_BINS = 120
_THROUGHPUTS = {
    "steps": catalog.STEP_THROUGHPUT,
    "samples": catalog.SAMPLE_THROUGHPUT,
    "tokens": catalog.TOKEN_THROUGHPUT,
    "flops": catalog.FLOP_THROUGHPUT,
}


class Timeline(NamedTuple):
    seconds: Array
    values: Array


class Series:
    """Cuts the run's time after warm-up into bins, between `edges`, and gives a value for each."""

    def __init__(self, run: RecordedRun) -> None:
        self._run, lead = run, run.lead
        warm = lead.after_warm_up
        start = warm.time if warm and warm.steps < lead.latest.steps else 0.0
        times, steps = lead.column("time"), lead.column("steps")
        # Edges are at lines where the step count grew, so that each bin holds whole steps.
        moments = np.unique(times[(np.diff(steps, prepend=0) > 0) & (times >= start)])
        if len(moments) > 1:
            self.edges = moments[np.unique(np.linspace(0, len(moments) - 1, _MAX_BINS + 1).round().astype(int))]
        else:
            self.edges = np.array([lead.latest.startup, max(run.elapsed, lead.latest.startup + 1e-3)])

    def throughput(self, unit: str) -> Timeline:
        return self._combined(_THROUGHPUTS[unit], [self._rate(rank, unit) for rank in self._run.ranks])

    def mfu(self) -> Timeline:
        peaks = {rank: rank.reading.peak_flops for rank in self._run.ranks if rank.reading}
        shares = [[mfu(rate, peak) for rate in self._rate(rank, "flops").tolist()] for rank, peak in peaks.items()]
        return self._combined(catalog.MFU, [np.array(each, dtype=float) for each in shares])

    def outside_backward(self) -> Array:
        """By rank and bin: seconds a step outside the backward pass, which is where ranks wait for each other."""
        grown, ranks = self._growth, self._run.ranks
        return np.array(
            [_ratio(grown(rank, "step_seconds") - grown(rank, "backward"), grown(rank, "steps")) for rank in ranks]
        )

    def gpus(self) -> list[Timeline]:
        """For each of `GPU_FIGURES`, the mean over the ranks."""
        histories = [columns for rank in self._run.ranks if (columns := rank.gpu_history.columns()).size]
        if not histories:
            return []
        seconds = max(histories, key=np.size)[0]
        values = np.array([[np.interp(seconds, times, column) for column in columns] for times, *columns in histories])
        means = _ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))
        return [Timeline(seconds, each) for each in means]

    def _rate(self, rank: Rank, field: str) -> Array:
        return _ratio(self._growth(rank, field), self._growth(rank, "step_seconds") + self._growth(rank, "stalled"))

    def _growth(self, rank: Rank, field: str) -> Array:
        """How much one of the rank's totals grew in each bin."""
        times = np.append(rank.latest.startup, rank.column("time")) + rank.started - self._run.lead.started
        totals = np.append(0.0, np.where(rank.column("steps") > 0, rank.column(field), 0.0))
        return np.asarray(np.diff(np.interp(self.edges, np.maximum.accumulate(times), totals)))

    def _combined(self, metric: catalog.Metric, by_rank: list[Array]) -> Timeline:
        by_bin = np.reshape(by_rank, (-1, len(self.edges) - 1)).T
        values = [across_ranks(metric, each[np.isfinite(each)].tolist()) for each in by_bin]
        return Timeline((self.edges[1:] + self.edges[:-1]) / 2, np.array(values, dtype=float))


def _ratio(amounts: Array, units: Array) -> Array:
    return np.asarray(amounts / np.where(units > 1e-9, units, np.nan))
