"""Turns what a script hands over into a number, without ever waiting for a device."""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from otel_train._internal.core.pending import Pending, Value

_MAX_DEPTH = 4
TORCH_READER = f"{__name__}.tensors"

latest_device: list[Any] = []  # the accelerator that a tensor was last read from. Emptied when a run begins


class ArrayValue(Pending):
    """A JAX or TensorFlow scalar. `float()` may wait for its device, so the background thread calls it."""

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
    """A float, or a `Pending` one that is still on a device. None if the value is not one real number."""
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
            return ArrayValue(value)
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


def is_inside_jit() -> bool:
    core = sys.modules.get("jax._src.core")
    return core is not None and not getattr(core, "trace_state_clean", lambda: True)()


def _read_on_host(value: Any) -> float | None:
    if hasattr(value, "item"):
        value = value.item()
    return None if isinstance(value, str | bytes | complex) else float(value)


def _read_tensor(tensor: Any) -> Value | None:
    tensors = sys.modules.get(TORCH_READER) or importlib.import_module(TORCH_READER)
    reading: Value | None = tensors.read(tensor)
    return reading
