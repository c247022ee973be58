"""One rank's windows of steps, as columns. What was not measured is NaN."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from otel_train._internal.schema import phases, thresholds
from otel_train._internal.schema.record_format import Window

COLUMNS = "until", "steps", "seconds", "peer_wait", "cpu_wait", "gc", "timed_steps", "jitter", *phases.IN_STEP
_NO_WORK = [0.0] * len(phases.IN_STEP)
_MAX_KEYS = 64  # of fixed work. Where the batches' shapes vary, most are seen once


class Windows:
    """Those of the warm-up are left out."""

    def __init__(self) -> None:
        self.rows: NDArray[np.float64] = np.empty((0, len(COLUMNS)))
        self.are_recorded = False  # the first release wrote none
        self.gpu_work: dict[str, tuple[array[int], array[float]]] = {}  # the windows' ends, and the work's seconds

    def __len__(self) -> int:
        return len(self.rows)

    def extend(self, windows: Sequence[Window]) -> None:
        self.are_recorded = self.are_recorded or bool(windows)
        values: list[float | None] = []
        for w in windows:
            if w.steps and w.until - w.steps >= thresholds.WARM_UP_STEPS:
                values += w.until, w.steps, w.seconds, w.peer_wait, w.cpu_wait, w.gc, w.timed_steps, w.jitter
                values += w.work if len(w.work) == len(_NO_WORK) else (w.work + _NO_WORK)[: len(_NO_WORK)]
                for key, seconds in w.gpu_work.items() if w.gpu_work else ():
                    self._add_gpu_work(key, w.until, seconds)
        if values:
            self.rows = np.concatenate([self.rows, np.fromiter(values, float, len(values)).reshape(-1, len(COLUMNS))])

    def _add_gpu_work(self, key: str, until: int, seconds: float) -> None:
        if key not in self.gpu_work:
            if len(self.gpu_work) >= _MAX_KEYS:
                del self.gpu_work[min(self.gpu_work, key=lambda each: len(self.gpu_work[each][0]))]
            self.gpu_work[key] = array("q"), array("f")
        self.gpu_work[key][0].append(until)
        self.gpu_work[key][1].append(seconds)

    def between(self, since: int, until: float) -> Windows:
        """Those of the steps after the first count, up to the second. With no `gpu_work`."""
        part, ends = Windows(), self.column("until")
        part.rows = self.rows[(ends > since) & (ends <= until)]
        return part

    def column(self, name: str) -> NDArray[np.float64]:
        return self.rows[:, COLUMNS.index(name)]

    def total(self, name: str) -> tuple[float, float] | None:
        """Its seconds, and those of the steps in which it was measured."""
        known = np.isfinite(values := self.column(name))
        seconds = float(self.column("seconds")[known].sum())
        return (min(seconds, float(values[known].sum())), seconds) if seconds > 0 else None
