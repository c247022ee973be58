"""Tells a jump in the loss from its ordinary noise.

The window is cut into four blocks, and noise is measured from each block's own median, so a falling curve does not
look noisy. Positive losses are compared as ratios, since their noise has a long upper tail.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import deque
from typing import NamedTuple

from otel_train._internal.schema.thresholds import SPIKE_MIN_RISE

_BLOCKS = 4
_MIN_LOSSES = 20
_ENOUGH_LOSSES = 100  # with fewer the noise is poorly known, and the tolerance is widened
_NORMAL_95TH, _NORMAL_HIGHEST = 1.645, 2.5  # in standard deviations; the highest is of 100 values


class _Block(NamedTuple):
    size: int
    median: float
    highest: float
    ratios: list[float]  # of its top quarter to its median. Empty unless all its losses are positive


class SpikeDetector:
    def __init__(self, window: int, tolerance: float) -> None:
        self.usual = 0.0
        self._tolerance = tolerance
        self._block_size = max(1, window // _BLOCKS)
        self._blocks: deque[_Block] = deque(maxlen=_BLOCKS)
        self._filling: list[float] = []
        self._limit = math.inf
        self._above = False

    def copy(self) -> SpikeDetector:
        twin = SpikeDetector(self._block_size * _BLOCKS, self._tolerance)
        twin._blocks, twin._filling, twin._limit = self._blocks.copy(), self._filling.copy(), self._limit
        return twin

    def begins_with(self, loss: float) -> bool:
        """Take in a finite loss, and say whether a spike begins with it."""
        above = loss > self._limit
        begins, self._above = above and not self._above, above
        self._filling.append(loss)
        if len(self._filling) >= self._block_size:
            self._close_block()
        return begins

    def take_calm(self, losses: list[float]) -> int:
        """Take in the finite losses before the first that is too high, and say how many those are."""
        taken = 0
        while part := losses[taken : taken + self._block_size - len(self._filling)]:
            calm = part if max(part) <= self._limit else list(itertools.takewhile(self._limit.__ge__, part))
            taken, self._above = taken + len(calm), self._above and not calm
            self._filling += calm
            if len(self._filling) < self._block_size:
                break
            self._close_block()
        return taken

    def _close_block(self) -> None:
        losses, self._filling = sorted(self._filling), []
        size = len(losses)
        median = losses[size // 2]
        ratios = [loss / median for loss in losses[size * 3 // 4 :]] if losses[0] > 0 else []
        self._blocks.append(_Block(size, median, losses[-1], ratios))
        self._learn()

    def _learn(self) -> None:
        sizes, medians, highest, all_ratios = zip(*self._blocks, strict=True)
        count = sum(sizes)
        usual = self.usual = medians[-1]
        self._limit = math.inf
        if count < _MIN_LOSSES or not usual:  # a loss that is mostly zero has no scale
            return
        tolerance = self._tolerance * math.sqrt(max(1.0, _ENOUGH_LOSSES / count))
        if all(all_ratios):
            ratios = sorted(itertools.chain(*all_ratios))
            deviation = math.log(ratios[-1 - count // 20]) / _NORMAL_95TH
            limit = usual * math.exp(min(tolerance * deviation, 700.0))
        else:
            deviation = max(map(operator.sub, highest, medians)) / _NORMAL_HIGHEST
            limit = usual + tolerance * deviation
        self._limit = max(limit, usual + abs(usual) * SPIKE_MIN_RISE)
