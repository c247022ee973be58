"""Notices that the job's memory is growing towards its limit, and that this rank has a part in it."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.core.health.anomalies import MemoryGrowth
from otel_train._internal.schema import thresholds

_RISES = 3  # one jump is a cache being filled, or a first save
_RISE = 0.005  # of the limit
_OWN_PART = 0.05  # of the growth: a machine may hold 16 ranks, and a neighbour's leak is not this rank's


class MemoryUse(NamedTuple):
    limit: int
    available: int
    process: int
    loader: int


class MemoryWatch:
    def __init__(self) -> None:
        self._best: MemoryUse | None = None  # the reading with the most available
        self._least_available = self._rises = 0
        self._warned = False

    def add(self, use: MemoryUse, step_number: int, now: float) -> MemoryGrowth | None:
        """Gives one warning in a run."""
        if (best := self._best) is None or use.available > best.available:
            self._best, self._least_available, self._rises = use, use.available, 0
            return None
        if use.available < self._least_available - _RISE * use.limit:
            self._least_available, self._rises = use.available, self._rises + 1
        lost, in_loader = best.available - use.available, use.loader - best.loader
        growth = use.process - best.process + in_loader
        is_near = use.available < thresholds.MEMORY_LEFT_SHARE * use.limit
        has_grown = lost > thresholds.MEMORY_GROWTH_SHARE * use.limit and growth > _OWN_PART * lost
        if self._warned or not (is_near and has_grown and self._rises >= _RISES):
            return None
        self._warned = True
        return MemoryGrowth(step_number, now, use.available, use.limit, growth, in_loader)
