"""The memory and CPU that the job may use, and this process's share of them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from otel_train._internal.hardware.control_group import ControlGroup, Memory
from otel_train._internal.hardware.loader_workers import loader_workers
from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric

_MIN_SECONDS = 0.5  # of CPU time between two readings; less would be mostly rounding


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
