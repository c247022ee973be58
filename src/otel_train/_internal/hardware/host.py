"""The memory and CPU that the job may use, this process's share of them, and what the scheduler gives a thread."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from otel_train._internal.hardware.loader_workers import loader_workers
from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric

_MIN_SECONDS = 0.5  # of CPU time between two readings; less would be mostly rounding
_NO_LIMIT = 2**60  # version 1 has a huge number for none
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class HostMonitor:
    def __init__(self, group: ControlGroup | None = None) -> None:
        self._group = group or ControlGroup()
        self._earlier_cpu: tuple[object, float, float] | None = None
        self._utilization: float | None = None
        self._queries: dict[tuple[Metric, ...], Callable[[], tuple[float | None, ...]]] = {
            (catalog.PROCESS_MEMORY,): lambda: (psutil.Process().memory_info().rss,),
            (catalog.LOADER_MEMORY,): lambda: (loader_workers.memory(),),
            (catalog.PROCESS_CPU_TIME,): lambda: (sum(psutil.Process().cpu_times()[:2]),),
            (catalog.HOST_MEMORY_LIMIT, catalog.HOST_MEMORY_AVAILABLE): self._memory,
            (catalog.HOST_CPU_UTILIZATION,): lambda: (self._cpu_utilization(),),
        }

    def read(self, *only: Metric) -> dict[Metric, float]:
        values: dict[Metric, float] = {}
        for metrics, query in self._queries.items():
            with contextlib.suppress(psutil.Error, OSError, LookupError, ValueError):  # a sandbox may hide any of them
                if not only or metrics[0] in only:
                    values |= {each: value for each, value in zip(metrics, query(), strict=True) if value is not None}
        return values

    def _memory(self) -> Memory:
        machine = psutil.virtual_memory()
        return Memory(*map(min, zip(Memory(machine.total, machine.available), *self._group.memory(), strict=True)))

    def _cpu_utilization(self) -> float | None:
        if (now := self._cpu_seconds()) is None:
            return None
        earlier = self._earlier_cpu
        if earlier is None or earlier[0] != now[0]:
            self._earlier_cpu, self._utilization = now, None
        elif (passed := now[2] - earlier[2]) >= _MIN_SECONDS:
            self._earlier_cpu, self._utilization = now, min(1.0, max(0.0, (now[1] - earlier[1]) / passed))
        return self._utilization

    def _cpu_seconds(self) -> tuple[object, float, float] | None:
        """What the job may use, the seconds of that which were used so far, and those that there were."""
        # Not `cpu_percent`, which measures from its previous call: ours would change the script's results.
        cores = [each._asdict() for each in psutil.cpu_times(percpu=True)]
        allowed = os.sched_getaffinity(os.getpid()) if hasattr(os, "sched_getaffinity") else set(range(len(cores)))
        if (quota := self._group.quota()) is not None and quota.cpus < len(allowed):
            return None if quota.used is None else (quota.cpus, quota.used, time.monotonic() * quota.cpus)
        own = [cores[core] for core in allowed]
        total = sum(
            each for core in own for name, each in core.items() if not name.startswith("guest")
        )  # also in `user`
        return allowed, total - sum(core["idle"] + core.get("iowait", 0.0) for core in own), total


def own_memory() -> tuple[int, int]:
    """This process's resident memory without the pages of files, such as a mapped dataset's; and its address space."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0), held.vms


class Memory(NamedTuple):
    limit: int
    available: int


class Quota(NamedTuple):
    cpus: float
    used: float | None  # CPU seconds so far


class ControlGroup:
    def __init__(self, root: Path = Path("/")) -> None:
        self._memory_files = [
            (folder / limit, folder / usage, folder / "memory.stat", prefix)
            for folder in _folders(root, "memory")
            for limit, usage, prefix in _MEMORY_FILES
            if (folder / limit).exists()
        ]
        self._cpu_folders = [
            folder
            for folder in _folders(root, "cpu")
            if any((folder / name).exists() for name in ("cpu.max", "cpu.cfs_quota_us"))
        ]

    def memory(self) -> list[Memory]:
        """One for each level that has a limit. The file cache counts as available."""
        found = []
        for limit_file, usage_file, statistics, prefix in self._memory_files:
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no number
                if (limit := int(limit_file.read_bytes())) < _NO_LIMIT:
                    figures = _table(statistics)
                    used = (
                        int(usage_file.read_bytes())
                        - figures[f"{prefix}active_file"]
                        - figures[f"{prefix}inactive_file"]
                    )
                    found.append(Memory(limit, min(limit, max(0, limit - used))))
        return found

    def quota(self) -> Quota | None:
        """The tightest."""
        found = []
        for folder in self._cpu_folders:
            with contextlib.suppress(OSError, ValueError, KeyError):
                quota, period = map(int, (folder / "cpu.max").read_text().split())
                found.append(Quota(quota / period, _table(folder / "cpu.stat")["usage_usec"] / 1e6))
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
                if quota > 0:
                    usage = folder / "cpuacct.usage"  # only where the two controllers are mounted together
                    found.append(Quota(quota / period, int(usage.read_text()) / 1e9 if usage.exists() else None))
        return min(found, key=lambda each: each.cpus, default=None)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's own and those above it, whose limits hold too. In a container only the top one may exist."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (top / each for each in (own, *own.parents) if (top / each).is_dir())


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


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
