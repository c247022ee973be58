"""When JAX really finishes each step. A call returns at once, so a thread of ours waits for its result instead."""

from __future__ import annotations

import functools
import queue
import time
import weakref
from time import perf_counter
from typing import Any, TypeAlias

from otel_train._internal.core.facts import DeviceTimes
from otel_train._internal.util import background

_BATCHING_SECONDS = 0.02  # waking for each quick step would take the GIL from the training thread
_MAX_AWAITED = 8192

# A result, when it was queued, the times to fill in, and whether it ends a step. None ends the thread.
_Awaited: TypeAlias = "queue.SimpleQueue[tuple[Any, float, DeviceTimes, bool] | None]"


class JaxClock:
    """Its thread starts with the first step, and ends when the clock is dropped."""

    def __init__(self) -> None:
        self._awaited: _Awaited = queue.SimpleQueue()
        self._latest: DeviceTimes | None = None

    def end_step(self, result: Any) -> DeviceTimes | None:
        """`result` is a small array that the step gave."""
        return self._await(result, ends_step=True)

    def end_call(self, result: Any) -> DeviceTimes | None:
        """For a call that is no step, such as an evaluation's."""
        return self._await(result, ends_step=False)

    def _await(self, result: Any, ends_step: bool) -> DeviceTimes | None:
        if self._latest is None:
            background.start(functools.partial(_wait, self._awaited), "otel-train-jax")
            weakref.finalize(self, self._awaited.put, None).atexit = False
        if self._awaited.qsize() >= _MAX_AWAITED:
            return None
        times = self._latest = DeviceTimes()
        self._awaited.put((result, perf_counter(), times, ends_step))
        return times

    def catch_up(self, timeout: float) -> None:
        deadline = perf_counter() + timeout
        while self._latest and not self._latest.ready and perf_counter() < deadline:
            time.sleep(0.001)


def _wait(awaited: _Awaited) -> None:
    previous: float | None = None
    while (step := awaited.get()) is not None:
        (result, queued, times, ends_step), step = step, None
        reached, was_ready = max(queued, previous or queued), True
        try:
            if not (was_ready := result.is_ready()):
                result.block_until_ready()
                reached = perf_counter()
        except Exception:  # the array has been donated, or the script's own next call will raise
            pass
        times.value, times.lag = None if previous is None else reached - previous, reached - queued
        previous, result, times.ready = reached if ends_step else previous, None, True
        if was_ready and awaited.empty():
            time.sleep(_BATCHING_SECONDS)
