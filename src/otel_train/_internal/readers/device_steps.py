"""What an accelerator can tell at the end of a step. Only for a device that the script is already using."""

from __future__ import annotations

from time import perf_counter

import torch

from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.readers import tensors
from otel_train._internal.readers.device_clock import DeviceClock, Marks

_MEMORY_SECONDS = 1.0


class DeviceSteps:
    def __init__(self) -> None:
        self._clock = DeviceClock()
        self._memory_due = 0.0

    def ended(self, places: list[torch.device], emit: Emitter, marks: Marks | None = None) -> None:
        if tensors.capturing():
            return
        try:
            if places[0].type == "cuda" and (times := self._clock.end_step(places[0], marks)) is not None:
                emit.device_times(times)
            if (now := perf_counter()) >= self._memory_due:
                self._memory_due = now + _MEMORY_SECONDS
                if (memory := allocator_memory(places)) is not None:
                    emit.memory(memory)
        except RuntimeError:  # the device has failed, and the script will hear of it from its own next call
            return


def allocator_memory(places: list[torch.device]) -> facts.Memory | None:
    kind = places[0].type
    if kind == "mps":
        return facts.Memory(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory(), None)
    if kind != "cuda":  # which is also how PyTorch names ROCm
        return None
    figures = [torch.cuda.memory_stats_as_nested_dict(place) for place in places]

    def total(name: str, when: str) -> int:
        return sum(each[name]["all"][when] for each in figures)

    if not all(figures) or not total("reserved_bytes", "current"):  # the script has another allocator
        return None
    return facts.Memory(
        total("allocated_bytes", "current"), total("reserved_bytes", "current"), total("allocated_bytes", "peak")
    )


device_steps = DeviceSteps()
