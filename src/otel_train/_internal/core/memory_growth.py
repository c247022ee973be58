"""Notices that the job's memory is growing towards its limit, and that this rank has a part in it."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.core.anomalies import MemoryGrowth
from otel_train._internal.schema import thresholds

_RISES = 3  # one jump is a cache being filled, or a first save
_OWN_PART = 0.05  # of the growth: a machine may hold 16 ranks, and a neighbour's leak is not this rank's


class MemoryUse(NamedTuple):
    limit: int
    available: int
    process: int
    loader: int


class MemoryWatch:
    def __init__(self) -> None:
        self._least: MemoryUse | None = None
        self._highest = self._rises = 0
        self._warned = False

    def add(self, use: MemoryUse, step_number: int, now: float) -> MemoryGrowth | None:
        """Gives one warning in a run."""
        least, own = self._least, use.process + use.loader
        if least is None or own <= least.process + least.loader:
            self._least, self._highest = use, max(own, self._highest)
            return None
        if own > self._highest + use.limit * thresholds.MEMORY_GROWTH_SHARE * _OWN_PART:
            self._highest, self._rises = own, self._rises + 1
        growth, lost = own - least.process - least.loader, least.available - use.available
        is_near = use.available < thresholds.MEMORY_LEFT_SHARE * use.limit
        has_grown = lost > thresholds.MEMORY_GROWTH_SHARE * use.limit and growth > _OWN_PART * lost
        if self._warned or not (is_near and has_grown and self._rises >= _RISES):
            return None
        self._warned = True
        return MemoryGrowth(step_number, now, use.available, use.limit, growth, use.loader - least.loader)
