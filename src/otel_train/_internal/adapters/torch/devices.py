"""Which devices hold a model, and in what precision they compute. Never initialises CUDA."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from otel_train._internal.core.facts import Devices
from otel_train._internal.util.diagnostics import printable

_COMPUTE_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def accelerators_among(places: Iterable[torch.device]) -> list[torch.device]:
    return sorted({place for place in places if place.type not in ("cpu", "meta")}, key=str)


def describe(places: Iterable[torch.device]) -> Devices | None:
    distinct = {place for place in places if place.type != "meta"}
    accelerators = accelerators_among(distinct)
    if not accelerators:
        return Devices("cpu") if distinct else None
    kind = accelerators[0].type
    if kind != "cuda" or not torch.cuda.is_initialized():
        return Devices(kind, accelerated=True, count=len(accelerators))
    cards: list[Any] = [torch.cuda.get_device_properties(place) for place in accelerators]
    uuids: tuple[str, ...] | None = None
    if torch.version.hip:
        uuids = ()
    elif all(hasattr(card, "uuid") for card in cards):
        uuids = tuple(f"GPU-{card.uuid}" for card in cards)
    # Different cards give a name that is in no table, and so no peak.
    name = " + ".join(sorted({_name(card) for card in cards}))
    return Devices(name, accelerated=True, count=len(cards), uuids=uuids)


def _name(card: Any) -> str:
    """ROCm gives the MI250 and the faster MI250X one name. Each half of the former has 104 compute units."""
    return "AMD Instinct MI250" if "MI250" in card.name and card.multi_processor_count == 104 else printable(card.name)


def compute_type(dtype: torch.dtype, place: torch.device, by_cudnn: bool = False) -> str | None:
    if dtype == torch.float32 and place.type == "cuda" and _allows_tf32(place, by_cudnn):
        return "tf32"
    return _COMPUTE_TYPES.get(dtype)


def _allows_tf32(place: torch.device, by_cudnn: bool) -> bool:
    if not torch.cuda.is_initialized() or torch.cuda.get_device_properties(place).major < 8:
        return False
    backends: Any = torch.backends
    # Reading the old switch raises once the script has used the new one.
    if hasattr(backends.cudnn, "conv"):
        return bool((backends.cudnn.conv if by_cudnn else backends.cuda.matmul).fp32_precision == "tf32")
    return bool((backends.cudnn if by_cudnn else backends.cuda.matmul).allow_tf32)
