"""One rank's windows of steps, as columns. What was not measured is NaN."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from otel_train._internal.schema import phases, thresholds
from otel_train._internal.schema.record_format import Window

COLUMNS = "until", "steps", "seconds", "peer_wait", "cpu_wait", "gc", *phases.IN_STEP
_NO_WORK = [0.0] * len(phases.IN_STEP)


class Windows:
    """Those of the warm-up are left out."""

    def __init__(self) -> None:
        self.rows: NDArray[np.float64] = np.empty((0, len(COLUMNS)))

    def __len__(self) -> int:
        return len(self.rows)

    def extend(self, windows: Sequence[Window]) -> None:
        rows = [
            (each.until, each.steps, each.seconds, each.peer_wait, each.cpu_wait, each.gc, *each.work, *_NO_WORK)
            for each in windows
            if each.steps and each.until - each.steps >= thresholds.WARM_UP_STEPS
        ]
        if rows:
            self.rows = np.concatenate([self.rows, np.array([row[: len(COLUMNS)] for row in rows], dtype=float)])

    def column(self, name: str) -> NDArray[np.float64]:
        return self.rows[:, COLUMNS.index(name)]

    def total(self, name: str) -> tuple[float, float] | None:
        """Its seconds, and those of the steps in which it was measured."""
        known = np.isfinite(values := self.column(name))
        seconds = float(self.column("seconds")[known].sum())
        return (min(seconds, float(values[known].sum())), seconds) if seconds > 0 else None
