"""Histograms and percentiles of durations."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import Counter

from otel_train._internal.schema import catalog
from otel_train._internal.schema.thresholds import WARM_UP_STEPS

_BUCKETS_PER_E = 100  # each is 1% wide
_SHORTEST = 1e-9


class Buckets:
    """Counts by the histogram's bounds, with one more for what is above them all."""

    def __init__(self, histogram: catalog.Metric) -> None:
        self.bounds = catalog.bounds_of(histogram)
        self.state: tuple[tuple[int, ...], float] = (0,) * (len(self.bounds) + 1), 0.0  # and the sum

    def add(self, ascending: list[float]) -> None:
        ends = [0, *map(bisect.bisect_right, itertools.repeat(ascending), self.bounds), len(ascending)]
        counts, total = self.state
        added = map(operator.sub, ends[1:], ends)
        # Replaced whole, since other threads read it.
        self.state = tuple(map(operator.add, counts, added)), total + sum(ascending)


class StepTimes:
    """Percentiles of any number of steps, within 0.5%. Warm-up is left out, as it is from the throughput."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._later: Counter[int] = Counter()
        self._longest = 0.0

    def add(self, durations: list[float]) -> None:
        room = 2 * WARM_UP_STEPS - len(self._first)
        self._first += durations[:room]
        if later := sorted(durations[room:]):
            self._later.update(_buckets(later))
            self._longest = max(self._longest, later[-1])

    def percentiles(self, *shares: float) -> list[float] | None:
        """By nearest rank. The share 1 gives the longest, exactly."""
        if len(self._first) < 2:
            return None
        warm = self._first[len(self._first) // 2 :]
        longest = max(self._longest, *warm)
        buckets, counts = zip(*sorted((self._later + Counter(_buckets(sorted(warm)))).items()), strict=True)
        ranks = list(itertools.accumulate(counts))
        found = [buckets[bisect.bisect_left(ranks, share * ranks[-1] - 1e-9)] for share in shares]
        return [
            longest if bucket == buckets[-1] and share == 1 else min(longest, math.exp(bucket / _BUCKETS_PER_E))
            for share, bucket in zip(shares, found, strict=True)
        ]


def _buckets(ascending: list[float]) -> dict[int, int]:
    """How many fall in each. Most steps share a few buckets, so the work goes by bucket and not by step."""
    counts: dict[int, int] = {}
    start = 0
    while start < len(ascending):
        bucket = round(math.log(ascending[start] or _SHORTEST) * _BUCKETS_PER_E)
        end = bisect.bisect_left(ascending, math.exp((bucket + 0.5) / _BUCKETS_PER_E), start + 1)
        counts[bucket], start = counts.get(bucket, 0) + end - start, end
    return counts
