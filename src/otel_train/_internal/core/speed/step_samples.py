"""This rank's own work in single steps. Sums over windows would hide a slow rank that changes from step to step.

Which steps are kept depends on their count alone, so the ranks have the same ones with no word between them.
"""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

from otel_train._internal.core.intervals import Block, Step
from otel_train._internal.schema import thresholds

_IN_A_ROW, _ROWS_IN_A_DOUBLING = 8, 16
_RECENT = 256
_OPPOSED = -0.5  # a correlation


class Work(NamedTuple):
    steps: int  # the run's count, with this one
    seconds: float | None  # without its wait for peers. None where that wait was not timed
    amount: float | None  # its tokens, or else its samples


def stands_for(steps: int) -> int:
    """For how many steps one that is kept does."""
    return max(1, (1 << steps.bit_length()) // (2 * _IN_A_ROW * _ROWS_IN_A_DOUBLING))


def next_kept(steps: int) -> int:
    """After that count. Each row has another offset, or a job that logs every 64th step would meet them all."""
    period = stands_for(steps + 1) * _IN_A_ROW
    row, place = divmod(steps + 1, period)
    offset = row * 37 % (period - _IN_A_ROW + 1)
    return row * period + max(place, offset) if place < offset + _IN_A_ROW else next_kept((row + 1) * period - 1)


class StepSamples:
    def __init__(self) -> None:
        self.unsent: list[Work] = []
        self.is_on = False  # in a job of several ranks
        self._next = self._next_timed = thresholds.WARM_UP_STEPS + 1
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT)  # each one's work and wait

    def add(self, steps: int, step: Step) -> None:
        """A GPU times only a few steps, of its own choice. Those show what a token costs."""
        is_due, waited = steps >= self._next, step.peer_wait
        is_timed = bool(step.device_times) and waited is not None and steps >= self._next_timed
        if step.count == 1 and (is_due or is_timed):
            own = step.duration - step.stalled - step.seconds["compilation"]
            amount = step.samples if step.tokens is None else step.tokens
            self._keep(steps, own, waited, amount if isinstance(amount, int | float) else None)
            self._next_timed = steps + 4 * stands_for(steps) if is_timed else self._next_timed

    def add_steady(self, before: int, block: Block, steps: int, samples: float) -> None:
        while (at := max(0, self._next - before - 1)) < steps:
            waited = None if block.peer_waits is None else sum(each[at] for each in block.peer_waits.values())
            self._keep(before + at + 1, block.durations[at], waited, block.tokens[at] if block.tokens else samples)

    def idle_share(self) -> float | None:
        """Of its steps, if it waits the longer the less work it has, and hardly at all when it has the most."""
        if len(self._recent) < thresholds.IMBALANCE_MIN_STEPS:
            return None
        work, waits = zip(*self._recent, strict=True)
        ordered = sorted(waits)
        usual, least = statistics.fmean(ordered[: -max(2, len(waits) // 50)]), ordered[len(waits) // 50]
        share = (usual - least) / max(usual + statistics.fmean(work), 1e-9)
        if share <= thresholds.IMBALANCE_SHARE or usual - least < thresholds.IMBALANCE_MIN_SECONDS or least > usual / 2:
            return None
        evens_out = len(set(work)) > 1 and statistics.correlation(work, waits) < _OPPOSED
        return share if evens_out and statistics.pstdev(work) > statistics.pstdev(waits) / 2 else None

    def _keep(self, steps: int, seconds: float, waited: float | None, amount: float | None) -> None:
        own = None if waited is None else max(0.0, seconds - waited)
        self.unsent.append(Work(steps, own, amount))
        self._next = max(self._next, next_kept(steps))
        if own is not None and waited is not None:
            self._recent.append((own, waited))
