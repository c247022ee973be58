"""What a captured profile shows at a glance, from PyTorch's own tables of its events."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from otel_train._internal.util.diagnostics import printable

STEP_LABEL, MICRO_STEP_LABEL = "step ", "micro-step "
_SHOWN_OPERATORS = 5
_SYNCS = "StreamSynchronize", "DeviceSynchronize", "EventSynchronize"  # of CUDA's runtime, or of HIP's


class Reading(NamedTuple):
    operators: list[tuple[str, float]]  # each with its share of the steps' time: on the device, if there is one
    device_idle: float | None
    syncs: dict[str, int] | None  # by the operator that waited


def read(events: Any) -> Reading | None:
    """`events` is a profiler's `EventList`."""
    on_host = [each for each in events if each.device_type.name == "CPU"]
    steps = [each.time_range for each in on_host if each.name.startswith(STEP_LABEL)]
    if not steps:
        return None
    host_names = {each.name for each in on_host}  # a label is drawn on the device's row too
    kernels = [each.time_range for each in events if each.device_type.name != "CPU" and each.name not in host_names]
    start, last_step_end = min(each.start for each in steps), max(each.end for each in steps)
    # The device may still be at work on earlier steps, which are not in the trace.
    since = min((each.start for each in kernels), default=start)
    whole = max(max(last_step_end, *(each.end for each in kernels), since) - since, 1e-9)
    rows = (row for row in events.key_averages() if row.device_type.name == "CPU" and _is_an_operator(row.key))
    times = Counter({row.key: row.self_device_time_total if kernels else row.self_cpu_time_total for row in rows})
    operators = [(printable(name, 80), time / whole) for name, time in times.most_common(_SHOWN_OPERATORS) if time]
    if not kernels:
        return Reading(operators, None, None)
    syncs = (each for each in on_host if each.name.endswith(_SYNCS) and start <= each.time_range.start < last_step_end)
    return Reading(operators, 1 - _busy(kernels) / whole, dict(Counter(map(_caller, syncs)).most_common()))


def _is_an_operator(name: str) -> bool:
    return not name.startswith((STEP_LABEL, MICRO_STEP_LABEL, "Optimizer.", "autograd::engine", "ProfilerStep"))


def _busy(kernels: list[Any]) -> float:
    """Streams overlap."""
    busy, until = 0.0, float("-inf")
    for each in sorted(kernels, key=lambda kernel: kernel.start):
        busy, until = busy + max(0.0, each.end - max(each.start, until)), max(until, each.end)
    return busy


def _caller(sync: Any) -> str:
    """The outermost operator around it, such as `aten::item`."""
    while sync.cpu_parent is not None and sync.cpu_parent.name.startswith("aten::"):
        sync = sync.cpu_parent
    return printable(sync.name, 80)
