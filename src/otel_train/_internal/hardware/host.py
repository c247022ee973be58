"""The machine's memory and CPU, and this process's share of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import psutil

from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric

_MIN_SECONDS = 0.5  # of CPU time between two readings; less would be mostly rounding


class HostMonitor:
    def __init__(self) -> None:
        self._earlier_cpu: tuple[float, float] | None = None
        self._utilization: float | None = None
        self._queries: dict[Metric, Callable[[], float | None]] = {
            catalog.PROCESS_MEMORY: lambda: psutil.Process().memory_info().rss,
            catalog.PROCESS_CPU_TIME: lambda: sum(psutil.Process().cpu_times()[:2]),
            catalog.HOST_MEMORY_AVAILABLE: lambda: psutil.virtual_memory().available,
            catalog.HOST_MEMORY_LIMIT: lambda: psutil.virtual_memory().total,
            catalog.HOST_CPU_UTILIZATION: self._cpu_utilization,
        }
        self.read()

    def read(self) -> dict[Metric, float]:
        values = {}
        for metric, query in self._queries.items():
            with contextlib.suppress(psutil.Error, OSError, LookupError, ValueError):  # a sandbox may hide any of them
                if (value := query()) is not None:
                    values[metric] = value
        return values

    def _cpu_utilization(self) -> float | None:
        # Not `cpu_percent`, which measures from its previous call: ours would change the script's results.
        times = psutil.cpu_times()._asdict()
        total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))  # also in `user`
        busy = total - times["idle"] - times.get("iowait", 0.0)
        if self._earlier_cpu is None:
            self._earlier_cpu = busy, total
        elif (passed := total - self._earlier_cpu[1]) >= _MIN_SECONDS:
            self._utilization = min(1.0, max(0.0, (busy - self._earlier_cpu[0]) / passed))
            self._earlier_cpu = busy, total
        return self._utilization
