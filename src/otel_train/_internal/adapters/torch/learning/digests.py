"""Digests of inputs and checksums of weights. They are sums of bits, so they are the same on any hardware."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from otel_train._internal.core.pending import Numbers, Value
from otel_train._internal.readers import tensors

_WHOLE_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED_VALUES = 256
_FEW_VALUES, _MAX_REPEATS = 2**20, 16


def can_digest(tensor: Any) -> bool:
    if not (tensors.is_readable(tensor) and tensor.numel()):
        return False
    if tensor.numel() > max(_FEW_VALUES, _MAX_REPEATS * tensor.untyped_storage().nbytes()):  # an expanded view
        return False
    return tensor.element_size() in _WHOLE_TYPES and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def digest(tensor: torch.Tensor) -> Value:
    """The checksum covers all the values, and a sample of them shows their order."""
    bits = _bits(tensor)
    sizes, strides = list(bits.shape), [1] * bits.dim()
    while torch.Size(sizes).numel() > _SAMPLED_VALUES:
        longest = sizes.index(max(sizes))
        sizes[longest], strides[longest] = (sizes[longest] + 1) // 2, strides[longest] * 2
    sample = bits[tuple(slice(None, None, stride) for stride in strides)]
    return tensors.computed(_hashed, bits.sum(dtype=bits.dtype), sample.clone())


def checksums(weights: Iterable[torch.Tensor]) -> list[Numbers]:
    sums: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    for bits in map(_bits, filter(can_digest, weights)):
        sums[bits.device, bits.dtype].append(bits.sum(dtype=bits.dtype))  # a wider sum would copy the tensor
    return [tensors.read_numbers(torch.stack(each)) for each in sums.values()]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_WHOLE_TYPES[tensor.element_size()])


def _hashed(*parts: torch.Tensor) -> float:
    return float(int.from_bytes(hashlib.sha256(ascii([each.tolist() for each in parts]).encode()).digest()[:6], "big"))
