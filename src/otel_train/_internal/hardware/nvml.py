"""NVML's queries, in the units of OpenTelemetry's `hw.*` convention."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric
from otel_train._internal.util.diagnostics import printable


class Figure(NamedTuple):
    metric: Metric
    attribute: tuple[str, str] | None = None


Query = Callable[[Any], dict[Figure, float]]

THROTTLE_BITS = {"power": 0x4, "thermal": 0x20 | 0x40, "power_brake": 0x80, "hardware": 0x8}
UNCORRECTED_ERRORS = Figure(catalog.HW_ERRORS, (catalog.ERROR_TYPE, "uncorrected"))
_CORRECTED_ERRORS = Figure(catalog.HW_ERRORS, (catalog.ERROR_TYPE, "corrected"))


def _one(metric: Metric, ask: Callable[[Any], float]) -> Query:
    return lambda gpu: {Figure(metric): ask(gpu)}


def _memory(gpu: Any) -> dict[Figure, float]:
    # Only the second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    return {Figure(catalog.GPU_MEMORY_USAGE): memory.used, Figure(catalog.GPU_MEMORY_LIMIT): memory.total}


def _clock(domain: str, code: int) -> Query:
    figure = Figure(catalog.GPU_CLOCK, (catalog.CLOCK_DOMAIN, domain))
    return lambda gpu: {figure: pynvml.nvmlDeviceGetClockInfo(gpu, code) * 1_000_000}


def _throttling(gpu: Any) -> dict[Figure, float]:
    try:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except pynvml.NVMLError:  # its name before driver 535
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return {
        Figure(catalog.GPU_THROTTLED, (catalog.THROTTLE_REASON, reason)): int(bool(reasons & bits))
        for reason, bits in THROTTLE_BITS.items()
    }


def _errors(figure: Figure, kind: int) -> Query:
    return lambda gpu: {figure: pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC)}


QUERIES: list[Query] = [
    _one(catalog.GPU_UTILIZATION, lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
    _memory,
    _one(catalog.POWER, lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    _one(catalog.ENERGY, lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000),
    _one(catalog.TEMPERATURE, lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)),
    _clock("sm", pynvml.NVML_CLOCK_SM),
    _clock("memory", pynvml.NVML_CLOCK_MEM),
    _throttling,
    _errors(_CORRECTED_ERRORS, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    _errors(UNCORRECTED_ERRORS, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
]


def find(wanted: tuple[str, ...] | None) -> list[tuple[str, str | None, Any]]:
    """The UUID, name and handle of these GPUs or, given None, of those visible to the process."""
    pynvml.nvmlInit()  # never shut down: the framework may be sharing the library
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
    uuids = [_text(_ask(pynvml.nvmlDeviceGetUUID, handle)) if handle else None for handle in handles]
    chosen = visible(os.environ.get("CUDA_VISIBLE_DEVICES"), uuids) if wanted is None else wanted
    return [
        (uuid, _text(_ask(pynvml.nvmlDeviceGetName, handle)), handle)
        for uuid, handle in zip(uuids, handles, strict=True)
        if uuid and uuid in chosen
    ]


def is_lost(error: Any) -> bool:
    return bool(error.value == pynvml.NVML_ERROR_GPU_IS_LOST)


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


def _ask(query: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return query(argument)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _text(value: str | bytes | None) -> str | None:
    if isinstance(value, bytes):
        value = _ask(bytes.decode, value)
    return printable(value) if isinstance(value, str) and value else None
