"""Asks the accelerator, at the end of each step, when it finished and how much memory is in use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.pending import Value
from otel_train._internal.readers import TORCH_READER, ArrayValue, latest_device

if TYPE_CHECKING:
    from otel_train._internal.core.facts import Memory
    from otel_train._internal.readers.device_clock import DeviceClock, Marks, Stretch
    from otel_train._internal.readers.jax_clock import JaxClock

_MEMORY_SECONDS = 1.0


class DeviceSteps:
    """Each run has its own. It touches only devices that the script already uses, and imports no framework first."""

    def __init__(self) -> None:
        self._torch_clock: DeviceClock | None = None
        self._memory_due = 0.0
        latest_device.clear()

    @functools.cached_property
    def jax_clock(self) -> JaxClock:
        from otel_train._internal.readers.jax_clock import JaxClock

        return JaxClock()

    def end_step(self, loss: Value | None, emit: Emitter) -> None:
        """For a step that the script or a trainer marked, whose device is known only from the values that it gave."""
        if places := latest_device[:]:
            self.catch_up()
            self.end_torch_step(places, emit)
            return
        array = loss.array if isinstance(loss, ArrayValue) else None
        if hasattr(array, "block_until_ready") and (times := self.jax_clock.end_step(array)) is not None:
            emit.device_times(times)

    def end_torch_step(
        self,
        places: list[Any],
        emit: Emitter,
        marks: Marks | None = None,
        stretches: Sequence[Stretch] = (),
        with_collectives: Collection[str] | None = None,
    ) -> None:
        if self._torch_clock is None:
            from otel_train._internal.readers.device_clock import DeviceClock

            self._torch_clock = DeviceClock()
        if sys.modules[TORCH_READER].capturing():
            return
        try:
            times = self._torch_clock.end_step(places[0], marks, stretches) if places[0].type == "cuda" else None
            if times is not None:
                times.with_collectives = with_collectives
                emit.device_times(times)
            if (now := perf_counter()) >= self._memory_due:
                self._memory_due = now + _MEMORY_SECONDS
                if (memory := allocator_memory(places)) is not None:
                    emit.memory(memory)
        except RuntimeError:  # the device has failed, and the script's own next call will raise
            return

    def catch_up(self, timeout: float = 0.0) -> None:
        """Collect the values that devices have delivered. For the training thread only."""
        if (tensors := sys.modules.get(TORCH_READER)) is not None:
            tensors.collect(timeout)
        if "jax_clock" in vars(self):
            self.jax_clock.catch_up(timeout)

    def memory(self) -> Memory | None:
        """The allocator's figures for the accelerator in use, if there is one."""
        torch: Any = sys.modules.get("torch")
        if torch is None or not (latest_device or torch.cuda.is_initialized()):
            return None
        try:
            return allocator_memory(latest_device or [torch.device("cuda", torch.cuda.current_device())])
        except RuntimeError:  # the device has failed
            return None


def allocator_memory(places: list[Any]) -> Memory | None:
    from otel_train._internal.core.facts import Memory  # slow to import, and most processes never need it

    torch, kind = sys.modules["torch"], places[0].type
    if kind == "mps":
        return Memory(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory(), None)
    if kind != "cuda":  # which is also how PyTorch names ROCm
        return None
    figures = [torch.cuda.memory_stats_as_nested_dict(place) for place in places]

    def total(name: str, when: str) -> int:
        return sum(each[name]["all"][when] for each in figures)

    if not all(figures) or not (reserved := total("reserved_bytes", "current")):  # the script has another allocator
        return None
    capacity = sum(torch.cuda.get_device_properties(place).total_memory for place in places)
    return Memory(total("allocated_bytes", "current"), reserved, total("allocated_bytes", "peak"), capacity)
