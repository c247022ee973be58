"""When JAX really finishes each step. A call returns at once, so a thread of ours waits for its result instead."""

from __future__ import annotations

import os
import queue
import time
from time import perf_counter
from typing import Any

from otel_train._internal.core.facts import DeviceTimes
from otel_train._internal.util import background

_BATCHING_SECONDS = 0.02  # waking for each quick step would take the interpreter's lock from the training
_MAX_AWAITED = 8192


class JaxClock:
    def __init__(self) -> None:
        self._process: int | None = None
        self._awaited: queue.SimpleQueue[tuple[Any, float, DeviceTimes]] = queue.SimpleQueue()
        self._latest: DeviceTimes | None = None

    def end_step(self, result: Any) -> DeviceTimes | None:
        """`result` is a small array that the step gave."""
        if self._process != os.getpid():
            self._process, self._awaited = os.getpid(), queue.SimpleQueue()
            background.start(self._wait, "otel-train-jax")
        if self._awaited.qsize() >= _MAX_AWAITED:
            return None
        times = self._latest = DeviceTimes()
        self._awaited.put((result, perf_counter(), times))
        return times

    def catch_up(self, timeout: float) -> None:
        deadline = perf_counter() + timeout
        while self._latest and not self._latest.ready and self._process == os.getpid() and perf_counter() < deadline:
            time.sleep(0.001)

    def _wait(self) -> None:
        previous: float | None = None
        while True:
            result, queued, times = self._awaited.get()
            reached, was_ready = max(queued, previous or queued), True
            try:
                if not (was_ready := result.is_ready()):
                    result.block_until_ready()
                    reached = perf_counter()
            except Exception:  # it has been donated, or the script will hear of the failure from its own next call
                pass
            times.value, times.lag = None if previous is None else reached - previous, reached - queued
            previous, result, times.ready = reached, None, True
            if was_ready and self._awaited.empty():
                time.sleep(_BATCHING_SECONDS)


jax_clock = JaxClock()
