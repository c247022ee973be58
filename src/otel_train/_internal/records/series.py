"""A run's history as curves over its elapsed seconds. NaN is a gap."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from otel_train._internal.records.ranks import GPU_FIGURES, Array, Rank
from otel_train._internal.records.runs import RecordedRun

_MAX_BINS = 120


class Curve(NamedTuple):
    seconds: Array
    values: Array


class Series:
    def __init__(self, run: RecordedRun) -> None:
        self._run, lead = run, run.lead
        warm = lead.warm.time if lead.warm and lead.warm.steps < lead.latest.steps else 0.0
        times, steps = lead.column("time"), lead.column("steps")
        # At lines that show progress, so that each stretch has whole steps in it.
        moments = np.unique(times[(np.diff(steps, prepend=0) > 0) & (times >= warm)])
        self.edges = (
            moments[np.unique(np.linspace(0, len(moments) - 1, _MAX_BINS + 1).round().astype(int))]
            if len(moments)
            else moments
        )
        if len(self.edges) < 2:
            self.edges = np.array([lead.latest.startup, max(run.elapsed, lead.latest.startup + 1e-3)])

    def loss(self) -> tuple[Rank, Curve]:
        """Of the first rank that has one: ranks do not write at the same steps."""
        rank = next((rank for rank in self._run.ranks if rank.early_losses), self._run.lead)
        early = np.array(rank.early_losses, dtype=float).reshape(-1, 2).T
        fresh = (np.diff(rank.column("steps"), prepend=0) > 0) & (rank.column("steps") > len(rank.early_losses))
        points = np.concatenate([early, [rank.column("time")[fresh], rank.column("loss")[fresh]]], axis=1)
        seconds, values = points[:, np.argsort(points[0])]
        return rank, Curve(seconds, np.where(np.abs(values) < 1e100, values, np.nan))

    def throughput(self, unit: str) -> Curve:
        rates = self._by_rank(lambda rank: self._rate(rank, unit))
        return self._curve(_over_ranks(np.nanmean, rates) * (1 if unit == "steps" else np.isfinite(rates).sum(0)))

    def mfu(self) -> Curve:
        def of(rank: Rank) -> Array:
            peak = rank.reading.peak_flops if rank.reading else None
            return self._rate(rank, "flops") / (peak if peak and peak >= 1 else np.nan)

        return self._curve(_over_ranks(np.nanmean, self._by_rank(of)))

    def own_time(self) -> Array:
        """By rank and stretch: seconds a step outside the backward pass, which is where ranks wait for each other."""

        def of(rank: Rank) -> Array:
            return _ratio(
                self._growth(rank, "step_seconds") - self._growth(rank, "backward"), self._growth(rank, "steps")
            )

        return self._by_rank(of)

    def gpus(self) -> list[Curve]:
        """For each of `GPU_FIGURES`, the mean over the ranks."""
        histories = [columns for rank in self._run.ranks if (columns := rank.gpu_history.columns()).size]
        if not histories:
            return []
        seconds = max(histories, key=np.size)[0]
        return [
            Curve(
                seconds,
                _over_ranks(np.nanmean, np.array([np.interp(seconds, each[0], each[index]) for each in histories])),
            )
            for index in range(1, len(GPU_FIGURES) + 1)
        ]

    def _by_rank(self, values: Callable[[Rank], Array]) -> Array:
        return np.array([values(rank) for rank in self._run.ranks])

    def _rate(self, rank: Rank, field: str) -> Array:
        return _ratio(self._growth(rank, field), self._growth(rank, "step_seconds") + self._growth(rank, "stalled"))

    def _growth(self, rank: Rank, field: str) -> Array:
        """Of one of its totals, in each stretch."""
        times = np.append(rank.latest.startup, rank.column("time")) + rank.started - self._run.lead.started
        totals = np.append(0.0, np.where(rank.column("steps") > 0, rank.column(field), 0.0))
        return np.asarray(np.diff(np.interp(self.edges, np.maximum.accumulate(times), totals)))

    def _curve(self, values: Array) -> Curve:
        return Curve((self.edges[1:] + self.edges[:-1]) / 2, values)


def _ratio(amounts: Array, units: Array) -> Array:
    return np.asarray(amounts / np.where(units > 1e-9, units, np.nan))


def _over_ranks(combine: Callable[..., Array], values: Array) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a stretch in which no rank has a value
        return combine(values, axis=0)
