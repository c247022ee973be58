"""GPU statistics through NVML, polled on a thread of their own: a query can take long, or hang."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.diagnostics import fault, printable

_POLL_SECONDS = 2.0
_STALE_SECONDS = 15.0

_QUERIES: dict[Metric, Callable[[Any], float]] = {
    catalog.GPU_UTILIZATION: lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    catalog.GPU_MEMORY_USAGE: lambda gpu: _memory(gpu).used,
    catalog.GPU_MEMORY_LIMIT: lambda gpu: _memory(gpu).total,
    catalog.POWER: lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    catalog.ENERGY: lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    catalog.TEMPERATURE: lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
}


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    name: str | None
    values: dict[Metric, float]


class GpuMonitor:
    """Polls the GPUs with these UUIDs or, given None, those visible to the process."""

    def __init__(self, uuids: tuple[str, ...] | None) -> None:
        self.uuids = uuids
        self._latest: tuple[float, list[GpuReading]] = (0.0, [])
        self._first_energy: dict[str, float] = {}
        self._stopped = threading.Event()
        if uuids != ():
            threading.Thread(target=self._poll, name="otel-train-nvml", daemon=True).start()

    def readings(self) -> list[GpuReading]:
        taken, readings = self._latest
        return readings if time.monotonic() - taken < _STALE_SECONDS else []

    def stop(self) -> None:
        self._stopped.set()

    def _poll(self) -> None:
        try:
            # Never shut down: the framework may be sharing the library.
            pynvml.nvmlInit()
            gpus = self._find()
            while gpus:
                readings = [self._read(uuid, gpu) for uuid, gpu in gpus.items()]
                self._latest = (time.monotonic(), readings)
                if self._stopped.wait(_POLL_SECONDS):
                    return
        except pynvml.NVMLError:
            return  # no driver, as on most laptops
        except Exception as error:
            fault("GPU monitoring", error)

    def _find(self) -> dict[str, Any]:
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
        uuids = [_text(_ask(pynvml.nvmlDeviceGetUUID, handle)) if handle else None for handle in handles]
        wanted = self.uuids if self.uuids is not None else visible(os.environ.get("CUDA_VISIBLE_DEVICES"), uuids)
        return {uuid: handle for uuid, handle in zip(uuids, handles, strict=True) if uuid and uuid in wanted}

    def _read(self, uuid: str, gpu: Any) -> GpuReading:
        values = {metric: value for metric, query in _QUERIES.items() if (value := _ask(query, gpu)) is not None}
        if catalog.ENERGY in values:  # NVML counts from when the driver was loaded
            values[catalog.ENERGY] -= self._first_energy.setdefault(uuid, values[catalog.ENERGY])
        return GpuReading(uuid, _text(_ask(pynvml.nvmlDeviceGetName, gpu)), values)


def visible(setting: str | None, uuids: list[str | None]) -> tuple[str | None, ...]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` names. As in CUDA, the list ends at its first bad entry."""
    if setting is None:
        return tuple(uuids)
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = uuids[int(entry) : int(entry) + 1]
        else:
            matches = [uuid for uuid in uuids if uuid and entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen.append(matches[0])
    return tuple(chosen)


def _memory(gpu: Any) -> Any:
    # Only the second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetMemoryInfo(gpu)


def _ask(query: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return query(argument)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _text(value: str | bytes | None) -> str | None:
    if isinstance(value, bytes):
        value = _ask(bytes.decode, value)
    return printable(value) if isinstance(value, str) and value else None
