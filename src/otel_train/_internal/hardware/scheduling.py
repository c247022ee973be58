"""What Linux's scheduler has given one thread."""

from __future__ import annotations

import os
from typing import NamedTuple


class ThreadTimes(NamedTuple):
    running: float
    waiting: float  # ready to run, in the run queue or held back by a control group's quota


def thread_times(native_id: int) -> ThreadTimes | None:
    try:
        descriptor = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)
        try:
            running, waiting, turns = map(int, os.read(descriptor, 256).split())
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    return ThreadTimes(running / 1e9, waiting / 1e9) if turns else None  # all 0 where the kernel does not count
