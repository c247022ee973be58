"""Times large matrix products, as a stand-in for a device's peak."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

_SIZES = {True: 8192, False: 1536}  # on an accelerator, and on a CPU
_ROUND_SECONDS = 0.2
_ROUNDS = 5


def measure() -> Iterator[tuple[str, str, float]]:
    """The name, compute type and FLOP/s of each kind of accelerator, or else of the CPU."""
    torch, jax = (importlib.util.find_spec(name) for name in ("torch", "jax"))
    if torch and (devices := _torch_accelerators(importlib.import_module("torch"))):
        yield from _with_torch(devices)
    elif jax and (not torch or importlib.import_module("jax").default_backend() != "cpu"):
        yield from _with_jax(importlib.import_module("jax"))
    elif torch:
        yield from _with_torch({"cpu": "cpu"})


def _torch_accelerators(torch: Any) -> dict[str, str]:
    for kind in "cuda", "xpu":
        if (backend := getattr(torch, kind)).is_available():
            return {backend.get_device_name(index): f"{kind}:{index}" for index in range(backend.device_count())}
    return {"mps": "mps"} if torch.backends.mps.is_available() else {}


def _with_torch(devices: dict[str, str]) -> Iterator[tuple[str, str, float]]:
    torch: Any = importlib.import_module("torch")
    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    for name, device in devices.items():
        size = _SIZES[device != "cpu"]
        for kind in ["fp32"] if device == "cpu" else types:  # a CPU may emulate the others, very slowly
            matrix = torch.randn(size, size, device=device).to(types[kind])
            yield name, kind, _best_rate(matrix, lambda product: product[0, 0].item())


def _with_jax(jax: Any) -> Iterator[tuple[str, str, float]]:
    device = jax.devices()[0]
    size, (kind, dtype) = (
        _SIZES[device.platform != "cpu"],
        ("fp32", "float32") if device.platform == "cpu" else ("bf16", "bfloat16"),
    )
    yield (
        device.device_kind,
        kind,
        _best_rate(jax.random.normal(jax.random.key(0), (size, size), dtype), jax.block_until_ready),
    )


def _best_rate(matrix: Any, wait_for: Callable[[Any], object]) -> float:
    def seconds_each(products: int) -> float:
        began = perf_counter()
        for _ in range(products):
            product = matrix @ matrix
        wait_for(product)
        return (perf_counter() - began) / products

    seconds_each(1)  # loads the kernel
    products = max(1, int(_ROUND_SECONDS / seconds_each(1)))
    return float(2 * len(matrix) ** 3 / min(seconds_each(products) for _ in range(_ROUNDS)))
