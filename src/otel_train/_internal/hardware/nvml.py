"""NVML's queries, in the units of OpenTelemetry's `hw.*` convention."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric
from otel_train._internal.util.diagnostics import printable


class Figure(NamedTuple):
    metric: Metric
    attribute: tuple[str, str] | None = None


class Device(NamedTuple):
    uuid: str
    name: str | None
    handle: Any
    card: Any  # for a MIG slice, the whole GPU's handle


Query = Callable[[Any], dict[Figure, float]]

THROTTLE_BITS = {"power": 0x4, "thermal": 0x20 | 0x40, "power_brake": 0x80, "hardware": 0x8}
UNCORRECTED_ERRORS = Figure(catalog.HW_ERRORS, (catalog.ERROR_TYPE, "uncorrected"))
_CORRECTED_ERRORS = Figure(catalog.HW_ERRORS, (catalog.ERROR_TYPE, "corrected"))
# A name may be missing from the binding as well as from the driver. The old `pynvml` distribution installs over ours.
UNAVAILABLE = pynvml.NVMLError, AttributeError, TypeError
_MAX_EVENTS = 64  # in one round


def _one(metric: Metric, ask: Callable[[Any], float]) -> Query:
    return lambda gpu: {Figure(metric): ask(gpu)}


def _memory(gpu: Any) -> dict[Figure, float]:
    # Only the second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    except UNAVAILABLE:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    return {Figure(catalog.GPU_MEMORY_USAGE): memory.used, Figure(catalog.GPU_MEMORY_LIMIT): memory.total}


def _temperature(gpu: Any) -> float:
    try:
        return int(pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU))
    except UNAVAILABLE:  # the call that it replaces, which is to go with CUDA 14
        return int(pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU))


def _clock(domain: str, code: str) -> Query:
    figure = Figure(catalog.GPU_CLOCK, (catalog.CLOCK_DOMAIN, domain))
    return lambda gpu: {figure: pynvml.nvmlDeviceGetClockInfo(gpu, getattr(pynvml, code)) * 1_000_000}


def _throttling(gpu: Any) -> dict[Figure, float]:
    try:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except UNAVAILABLE:  # its name before driver 535
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return {
        Figure(catalog.GPU_THROTTLED, (catalog.THROTTLE_REASON, reason)): int(bool(reasons & bits))
        for reason, bits in THROTTLE_BITS.items()
    }


def _errors(figure: Figure, kind: str) -> Query:
    return lambda gpu: {
        figure: pynvml.nvmlDeviceGetTotalEccErrors(gpu, getattr(pynvml, kind), pynvml.NVML_VOLATILE_ECC)
    }


class XidErrors:
    """A query that counts one GPU's Xid errors. NVML has no counter of them, only events."""

    def __init__(self) -> None:
        self._events: Any = None
        self._is_registered = False
        self._counts: Counter[Figure] = Counter()

    def __call__(self, gpu: Any) -> dict[Figure, float]:
        if self._events is None:
            self._events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, self._events)
            self._is_registered = True
        with contextlib.suppress(*UNAVAILABLE):  # with no event left, it times out
            for _ in range(_MAX_EVENTS * self._is_registered):
                number = pynvml.nvmlEventSetWait(self._events, 0).eventData
                self._counts[Figure(catalog.GPU_XID_ERRORS, (catalog.XID, str(number)))] += 1
        return dict(self._counts)

    def close(self) -> None:
        if self._events is not None:
            _ask(pynvml.nvmlEventSetFree, self._events)


_OF_A_SLICE: list[Query] = [
    _one(catalog.GPU_UTILIZATION, lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
    _memory,
    _one(catalog.POWER, lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    _one(catalog.ENERGY, lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000),
]
QUERIES: list[Query] = [
    *_OF_A_SLICE,
    _one(catalog.TEMPERATURE, _temperature),
    _clock("sm", "NVML_CLOCK_SM"),
    _clock("memory", "NVML_CLOCK_MEM"),
    _throttling,
    _errors(_CORRECTED_ERRORS, "NVML_MEMORY_ERROR_TYPE_CORRECTED"),
    _errors(UNCORRECTED_ERRORS, "NVML_MEMORY_ERROR_TYPE_UNCORRECTED"),
]


def find(wanted: tuple[str, ...] | None) -> list[Device]:
    """The GPUs or MIG slices with these UUIDs or, given None, those visible to the process."""
    pynvml.nvmlInit()  # never shut down: the framework may be sharing the library
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
    cards = [_device(handle, handle) for handle in handles]
    slices = [each for card in cards if card for each in _slices(card.handle)]
    setting, uuids = os.environ.get("CUDA_VISIBLE_DEVICES"), [each.uuid if each else None for each in cards]
    if wanted is None and not _is_in_nvmls_order(setting, cards):
        return []
    if wanted is None:
        wanted = tuple(
            filter(None, visible(setting, uuids + [each.uuid for each in slices if "MIG-" in (setting or "")]))
        )
    bare = {uuid.partition("-")[2] for uuid in wanted}  # CUDA gives a UUID with neither `GPU-` nor `MIG-`
    return [each for each in (*cards, *slices) if each and each.uuid.partition("-")[2] in bare]


def _is_in_nvmls_order(setting: str | None, cards: list[Device | None]) -> bool:
    """By default CUDA numbers the fastest GPU first, so among unlike ones an index may mean another GPU here."""
    has_indices = any(entry.strip().isdecimal() for entry in (setting or "").split(","))
    is_mixed = len({card.name for card in cards if card and card.name}) > 1
    return not (has_indices and is_mixed) or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def handle_for(query: Query, device: Device) -> Any:
    """A MIG slice shares its card's heat, clocks and errors. The card's load and power say nothing of one slice."""
    return device.handle if query in _OF_A_SLICE else device.card


def is_lost(error: Exception) -> bool:
    return bool(getattr(error, "value", None) == pynvml.NVML_ERROR_GPU_IS_LOST)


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


def _device(handle: Any, card: Any) -> Device | None:
    uuid = _text(_ask(pynvml.nvmlDeviceGetUUID, handle)) if handle else None
    return Device(uuid, _text(_ask(pynvml.nvmlDeviceGetName, handle)), handle, card) if uuid else None


def _slices(card: Any) -> list[Device]:
    with contextlib.suppress(*UNAVAILABLE):
        places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        handles = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places]
        return [found for handle in handles if (found := _device(handle, card))]
    return []


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _text(value: str | bytes | None) -> str | None:
    if isinstance(value, bytes):
        value = _ask(bytes.decode, value)
    return printable(value) if isinstance(value, str) and value else None
