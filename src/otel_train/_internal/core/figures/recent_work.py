"""What a rank's latest steps were spent on, for the alerts that compare ranks while they train."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

from otel_train._internal.core.figures.windows import Window, Windows
from otel_train._internal.schema import thresholds

_STRETCH_SECONDS, _STRETCHES = 5.0, 8


class Work(NamedTuple):
    seconds: dict[str, float]  # of a step, by phase, without the timed waits for peers
    margin: float  # seconds of a step that noise or a wait for a CPU may explain
    has_waits: bool
    cpu_wait: float  # shares of the steps' time
    garbage_collection: float


class RecentWork:
    """It reads totals now and then, so a step costs nothing more."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._totals: deque[Window] = deque(maxlen=_STRETCHES + 1)
        self._due = 0.0
        self._latest: Work | None = None

    def read(self, now: float) -> Work | None:
        before = self._totals[-1].steps if self._totals else thresholds.WARM_UP_STEPS
        if now >= self._due and (total := self._windows.total()).steps > before:
            self._due = now + _STRETCH_SECONDS
            self._totals.append(total)
            if len(self._totals) > thresholds.STRAGGLER_MIN_WINDOWS + thresholds.STRAGGLER_HICCUPS:
                self._latest = _work([later.plus(earlier, -1) for earlier, later in itertools.pairwise(self._totals)])
        return self._latest


def peer_group(
    rank: int,
    stage: int | None,
    tensor_group: int | None,
    parameters: int | None,
    point_to_point: bool,
    replica_group: int | None,
) -> str:
    """The same for ranks that have the same work."""
    if stage is not None:
        role = f"stage {stage}"
    elif point_to_point:  # a pipeline of the script's own making
        role = f"rank {rank}" if replica_group is None else f"replicas of {replica_group}"
    else:
        role = f"{parameters or 'uncounted'} parameters"
    # Compiled code waits for its tensor-parallel peers unseen, so those are compared only with each other.
    return role if tensor_group is None else f"{role}, tensor group {tensor_group}"


def _work(stretches: list[Window]) -> Work:
    kept = sorted(stretches, key=_own_work)[: -thresholds.STRAGGLER_HICCUPS]
    total = kept[0]
    for stretch in kept[1:]:
        total = total.plus(stretch)
    seconds = {phase: max(0.0, each / total.steps) for phase, each in total.work.items()}
    seconds["other"] = max(0.0, _own_work(total) - sum(seconds.values()))
    # From one stretch to the next, so that a rank's turning slow is not taken for noise.
    changes = sorted(abs(_own_work(a) - _own_work(b)) for a, b in itertools.pairwise(stretches))
    error = thresholds.MAD_TO_SIGMA * changes[len(changes) // 2] / len(kept) ** 0.5
    cpu_wait, collecting, whole = total.cpu_wait or 0.0, total.garbage_collection or 0.0, max(total.seconds, 1e-9)
    margin = thresholds.STRAGGLER_NOISE_FACTOR * error + cpu_wait / total.steps
    return Work(seconds, margin, total.peer_wait is not None, cpu_wait / whole, collecting / whole)


def _own_work(stretch: Window) -> float:
    return (stretch.seconds - (stretch.peer_wait or 0.0)) / stretch.steps
