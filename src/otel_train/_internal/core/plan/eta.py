"""How long further steps will take, with the evaluations and checkpoints among them."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from otel_train._internal.core.intervals import Checkpoint, Evaluation, Pause

BLOCK_SECONDS = 2.0
BLOCK_STEPS = 5
_MAX_BLOCKS = 300
_BLOCKS_FOR_A_CHANGE = 3
_CHANGE = 1.04
_OUTLIER = 3.0
_EARLY_STEPS = 5  # a pause by then says nothing of how often one comes


class _Block(NamedTuple):
    steps: int
    seconds: float

    @property
    def pace(self) -> float:
        return self.seconds / self.steps


class Pace:
    """Seconds a step: the mean since the pace last changed, so that it is both steady and quick to follow."""

    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque(maxlen=_MAX_BLOCKS)
        self._counted = _Block(0, 0.0)
        self.seconds_per_step: float | None = None

    def start_from(self, steps: int, seconds: float) -> None:
        self._counted = _Block(steps, seconds)

    def reach(self, steps: int, seconds: float) -> None:
        """Called with the run's total steps and step time so far."""
        block = _Block(steps - self._counted.steps, seconds - self._counted.seconds)
        if block.steps < BLOCK_STEPS or block.seconds < BLOCK_SECONDS:
            return
        self._counted = _Block(steps, seconds)
        self._blocks.append(block)
        if len(self._blocks) > _BLOCKS_FOR_A_CHANGE and self._has_changed():
            # The first of the new blocks may be partly of the old pace.
            while len(self._blocks) >= _BLOCKS_FOR_A_CHANGE:
                self._blocks.popleft()
        self.seconds_per_step = self._mean()

    def _mean(self) -> float:
        blocks = sorted(self._blocks, key=lambda block: block.pace)
        if len(blocks) > 2 and blocks[-1].pace > blocks[-2].pace * _OUTLIER:  # one hang is not a pace
            blocks.pop()
        return sum(block.seconds for block in blocks) / sum(block.steps for block in blocks)

    def _has_changed(self) -> bool:
        paces = [block.pace for block in self._blocks]
        earlier, latest = sorted(paces[:-_BLOCKS_FOR_A_CHANGE]), paces[-_BLOCKS_FOR_A_CHANGE:]
        tenth = len(earlier) // 10
        return min(latest) > earlier[-1 - tenth] * _CHANGE or max(latest) * _CHANGE < earlier[tenth]


class _Recurrence:
    """The evaluations so far, or the checkpoints. Several after the same step count as one."""

    def __init__(self, step: int) -> None:
        self.first = self.latest = step
        self.count = 1
        self.seconds = self.first_seconds = 0.0

    def add(self, step: int, seconds: float) -> None:
        self.count += step != self.latest
        self.latest = step
        self.seconds += seconds
        self.first_seconds += seconds if self.count == 1 else 0.0

    def seconds_until(self, last_step: int, step: int) -> float:
        if self.count == 1 and self.first <= _EARLY_STEPS:
            return 0.0
        period = (self.latest - self.first) / (self.count - 1) if self.count > 1 else self.first
        # The first may have had to compile, or to make a folder.
        mean = (self.seconds - self.first_seconds) / (self.count - 1) if self.count > 2 else self.seconds / self.count
        return mean * math.floor((last_step - self.latest) / max(period, step - self.latest, 1) + 1e-6)


class Interruptions:
    """Steps here count from the start of this run."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Recurrence] = {}

    def add(self, pause: Evaluation | Checkpoint, step: int) -> None:
        if pause.background or isinstance(pause.parent, Pause) or step <= 0:
            return
        end = (pause.blocked_until if isinstance(pause, Checkpoint) else None) or pause.end
        self._kinds.setdefault(pause.phase, _Recurrence(step)).add(step, end - pause.start)

    def seconds_until(self, last_step: int, step: int) -> float:
        return sum(kind.seconds_until(last_step, step) for kind in self._kinds.values())
