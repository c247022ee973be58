"""The memory of this process's data loader workers."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable

_MAX_WORKERS = 1024
_FRESH_SECONDS = 2.0
_COST_FACTOR = 500  # the kernel walks a worker's page tables for each reading, so large ones are read less often


class _Workers:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._pids: deque[int] = deque(maxlen=_MAX_WORKERS)
        self.at_work: dict[int, list[int]] = {}  # by the pass, for those that are under way
        self._memory: int | None = None
        self._due = self._earliest = 0.0

    def add(self, pids: Iterable[int]) -> None:
        if self._parent != os.getpid():
            self._parent = os.getpid()
            self._pids.clear()
        self._pids.extend(set(pids) - set(self._pids.copy()))
        self._due = self._earliest

    def pids(self) -> set[int]:
        return set(self._pids.copy()) if self._parent == os.getpid() else set()

    def in_open_passes(self) -> list[int]:
        return [pid for pids in list(self.at_work.values()) for pid in pids] if self._parent == os.getpid() else []

    def memory(self) -> int | None:
        """Their proportional set sizes, in which a shared page is divided among those that have it."""
        import psutil

        if self._parent != os.getpid() or not self._pids:
            return None
        if (now := time.monotonic()) >= self._due:
            sizes, began = [], time.thread_time()
            for pid in self._pids.copy():
                try:
                    sizes.append(psutil.Process(pid).memory_full_info().pss)
                except (psutil.Error, OSError, AttributeError):  # it has ended, or this is not Linux
                    with contextlib.suppress(ValueError):
                        self._pids.remove(pid)
            self._memory, self._earliest = sum(sizes) or None, now + (time.thread_time() - began) * _COST_FACTOR
            self._due = max(now + _FRESH_SECONDS, self._earliest)
        return self._memory


loader_workers = _Workers()
