"""Which steps are to be captured."""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

from otel_train._internal.core.figures.rates import Totals
from otel_train._internal.core.plan.eta import BLOCK_SECONDS, BLOCK_STEPS
from otel_train._internal.schema import phases
from otel_train._internal.schema.settings import Settings
from otel_train._internal.schema.thresholds import WARM_UP_STEPS
from otel_train._internal.util.rate_limit import RateLimit

MICRO_STEP_PHASES = frozenset(phases.IN_STEP) - {"optimizer"}  # any of them can begin a step or a micro-step
SLOWER = 1.3
SECONDS_APART = 1800.0
MAX_SLOW_CAPTURES = 5
_USUAL_BLOCKS = 3, 100  # at least, and at most
_SLOW_BLOCKS = 2


class Window(NamedTuple):
    first: int
    last: int
    trigger: str


class Schedule:
    def __init__(self, settings: Settings, rank: int) -> None:
        asked, ranks = settings.profile or (), settings.profile_ranks
        listed = "all" in ranks or str(rank) in ranks if ranks else rank == 0
        self.signals = [each for each in asked if each.startswith("SIG")]
        self.requested: str | None = None  # by a signal handler or the background thread
        self._length = settings.profile_steps
        self._obeys_signals = listed or not ranks
        self._slowdown = _Slowdown() if listed and "slow" in asked else None
        ranges = [[int(end) for end in each.split("-")] for each in asked if listed and each[0].isdigit()]
        self._ranges = deque(sorted((ends[0], ends[1] if ends[1:] else ends[0] + self._length - 1) for ends in ranges))

    def heard_signal(self) -> None:
        if self._obeys_signals:
            self.requested = "signal"

    def look(self, totals: Totals, now: float) -> None:
        """Request a capture if the steps have slowed down."""
        if self._slowdown is not None and self._slowdown.has_begun(totals, now):
            self.requested = self.requested or "slow"

    def steps_until_next(self, done: int) -> float:
        return self._ranges[0][0] - 1 - done if self._ranges else float("inf")

    def due(self, done: int) -> Window | None:
        """The capture that begins with the next step."""
        while self._ranges and self._ranges[0][0] <= done + 1:
            if (last := self._ranges.popleft()[1]) > done:  # a resumed run may be past it
                return Window(done + 1, last, "step")
        trigger, self.requested = self.requested, None
        return Window(done + 1, done + self._length, trigger) if trigger else None


class _Slowdown:
    """Two blocks of steps in a row that are slower than the median of those before."""

    def __init__(self) -> None:
        self._paces: deque[float] = deque(maxlen=_USUAL_BLOCKS[1] + _SLOW_BLOCKS)
        self._counted: tuple[int, float] | None = None
        self._allowance, self._left = RateLimit(1, 1 / SECONDS_APART), MAX_SLOW_CAPTURES

    def has_begun(self, totals: Totals, now: float) -> bool:
        if self._counted is None:
            self._counted = (totals.steps, totals.seconds) if totals.calls >= WARM_UP_STEPS else None
            return False
        steps, seconds = totals.steps - self._counted[0], totals.seconds - self._counted[1]
        if steps < BLOCK_STEPS or seconds < BLOCK_SECONDS:
            return False
        self._counted = totals.steps, totals.seconds
        self._paces.append(seconds / steps)
        paces = list(self._paces)
        usual, latest = paces[:-_SLOW_BLOCKS], paces[-_SLOW_BLOCKS:]
        slower = len(usual) >= _USUAL_BLOCKS[0] and min(latest) > SLOWER * statistics.median(usual)
        begun = slower and self._left > 0 and self._allowance.take(now)
        self._left -= begun
        return begun
