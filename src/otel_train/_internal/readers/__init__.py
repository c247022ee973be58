"""Turns what a script hands over into a number, without ever waiting for a device."""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.facts import Memory
from otel_train._internal.core.pending import Pending, Value
from otel_train._internal.readers.jax_clock import jax_clock

_MAX_DEPTH = 4
_TORCH_READER = f"{__name__}.tensors"

latest_device: list[Any] = []  # the accelerator of the last tensor that was read from one


class _Converted(Pending):
    """An array of another framework. `float()` may wait for its device, so the background thread calls it."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def poll(self) -> bool:
        if not self.ready:
            try:
                if hasattr(self.array, "is_ready") and not self.array.is_ready():
                    return False
                self.value = float(self.array.item() if hasattr(self.array, "item") else self.array)
            except Exception:
                self.value = None
            self.ready, self.array = True, None
        return True


def read(value: Any) -> Value | None:
    """The value as a reading, or None if it is not one real number."""
    if type(value) is float:
        return value
    try:
        if isinstance(value, int | float):
            return float(value)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _read_tensor(value)
        if isinstance(value, numbers.Number) or type(value).__module__.startswith("numpy"):
            return _read_on_host(value)
        if hasattr(value, "__float__") and all(size == 1 for size in getattr(value, "shape", (0,))):
            return _Converted(value)
    except Exception:  # a number too large for a float, or an object that only looks like one
        return None
    return None


def named(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values in nested mappings, each with its keys joined by slashes."""
    for key, value in values.items():
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from named(value, f"{prefix}{key}/", depth + 1)
        else:
            yield f"{prefix}{key}", value


def catch_up(timeout: float = 0.0) -> None:
    """Collect the readings that devices have delivered. For the training thread only."""
    if (tensors := sys.modules.get(_TORCH_READER)) is not None:
        tensors.collect(timeout)
    jax_clock.catch_up(timeout)


def end_step(loss: Value | None, emit: Emitter) -> None:
    """Has the device say when it is done with a step. One whose loss is a JAX array is over when that is ready."""
    if latest_device:
        from otel_train._internal.readers.device_steps import device_steps

        catch_up()
        device_steps.ended(latest_device, emit)
        return
    array = loss.array if isinstance(loss, _Converted) else None
    if hasattr(array, "block_until_ready") and (times := jax_clock.end_step(array)) is not None:
        emit.device_times(times)


def is_inside_jit() -> bool:
    core = sys.modules.get("jax._src.core")
    return core is not None and not getattr(core, "trace_state_clean", lambda: True)()


def allocator_figures() -> Memory | None:
    """Of the accelerator in use, if there is one."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not (latest_device or torch.cuda.is_initialized()):
        return None
    from otel_train._internal.readers.device_steps import allocator_memory

    try:
        return allocator_memory(latest_device or [torch.device("cuda", torch.cuda.current_device())])
    except RuntimeError:  # the device has failed
        return None


def _read_on_host(value: Any) -> float | None:
    if hasattr(value, "item"):
        value = value.item()
    return None if isinstance(value, str | bytes | complex) else float(value)


def _read_tensor(tensor: Any) -> Value | None:
    tensors = sys.modules.get(_TORCH_READER) or importlib.import_module(_TORCH_READER)
    reading: Value | None = tensors.read(tensor)
    return reading
