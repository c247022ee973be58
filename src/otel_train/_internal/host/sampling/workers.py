"""Where a loader's workers are, while the training thread waits for them."""

from __future__ import annotations

import random
from collections.abc import Callable
from time import perf_counter, thread_time
from types import FrameType

from otel_train._internal.core.speed.lines import Place
from otel_train._internal.host import stacks
from otel_train._internal.host.sampling.places import in_a_worker
from otel_train._internal.host.workers import hangs
from otel_train._internal.host.workers.remote_stack import Reader

_TRIED_WORKERS = 3
_COST_FACTOR = 30  # a read's CPU time is followed by so many times that without one


class WorkerLines:
    def __init__(self) -> None:
        self.pids: Callable[[], list[int]] = list  # of the passes that are under way
        self._reader, self._chance = Reader(), random.Random()
        self._latest: Place | None = None
        self._due = 0.0

    def are_awaited(self, frames: list[FrameType]) -> bool:
        return any(each.f_code.co_name == "_get_data" and stacks.is_in(each, hangs.LOADERS) for each in frames)

    def busy_line(self) -> Place | None:
        """Of one that has work. Between two reads, the earlier one stands."""
        if perf_counter() >= self._due:
            began, pids, self._latest = thread_time(), self.pids(), None
            for pid in self._chance.sample(pids, min(len(pids), _TRIED_WORKERS)):
                lines = hangs.from_the_loop(self._reader.stack_here(pid) or [])
                if lines and not hangs.is_idle(lines):
                    self._latest = in_a_worker(lines)
                    break
            self._due = perf_counter() + (thread_time() - began) * _COST_FACTOR
        return self._latest
