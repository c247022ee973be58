"""The CPU time that this package has used, for `training.telemetry.time`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import thread_time


class _Meter:
    """No lock: a rare lost addition matters less than the cost of one."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = 0.0


spent = _Meter()


@contextlib.contextmanager
def counted() -> Iterator[None]:
    """Adds this thread's CPU time. The hooks add wall time instead, whose clock is far cheaper to read."""
    began = thread_time()
    try:
        yield
    finally:
        spent.seconds += thread_time() - began
