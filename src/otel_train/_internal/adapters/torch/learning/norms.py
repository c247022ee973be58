"""Reads the norms of gradients, weights and one update, from this rank's own shards. Call it with no modes on."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from otel_train._internal.core.learning.notes import GRADIENT, UPDATE, WEIGHT, Look, Norms
from otel_train._internal.core.pending import UNKNOWN, Value
from otel_train._internal.readers import tensors

_COPY_BYTES = {"cpu": 2**27, "cuda": 2**29}  # of weights, held while the optimizer steps
_FREE_SHARE = 1 / 8  # of a GPU's free memory
_TENSOR_SECONDS = 2.5e-5  # whatever its size
_PYTHON_SHARE, _ARITHMETIC_SHARE = 0.00005, 0.0005  # of the time, once a run is long


class Member(NamedTuple):
    """A weight that the optimizer updates."""

    block: str
    weight: Any
    flat_shards: int


def local_part(tensor: Any) -> tuple[torch.Tensor, int] | None:
    """With the number of shards that the ranks have. None for a tensor that can't be read without harm."""
    shards = 1
    if hasattr(type(tensor), "placements"):
        if any(each.is_partial() for each in tensor.placements):
            return None
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        tensor, shards = tensor._local_tensor, math.prod(size for size, how in sizes if not how.is_replicate())
    if type(tensor) is torch.Tensor and tensor.is_sparse and tensor.is_cpu:
        tensor = tensor.coalesce().values()
    if not tensors.is_readable(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    return (tensor, shards) if tensor.element_size() > 1 else None


class Reading:
    """Of one update. The weights are copied before it, as far as there is room."""

    def __init__(self, look: Look, members: list[Member]) -> None:
        self.look, self.members = look, members
        self._parts = [local_part(each.weight) for each in members]
        look.is_sharded = any(
            part and part[1] * each.flat_shards > 1 for each, part in zip(members, self._parts, strict=True)
        )
        self._copied: list[Member] = []
        self._copies: list[torch.Tensor] = []

    def read_gradients(self, scale: Value | None) -> None:
        # The first FSDP gives a rank no gradient for a weight of which it has no part.
        held = [(each, each.weight.grad if each.weight.numel() else each.weight) for each in self.members]
        present = [(each, local_part(gradient)) for each, gradient in held if gradient is not None]
        self._add(GRADIENT, present, UNKNOWN if scale is None else scale)

    def read_weights(self, may_copy: bool) -> None:
        self._add(WEIGHT, zip(self.members, self._parts, strict=True))
        chosen = self._blocks_to_copy() if may_copy else set()
        for each, part in zip(self.members, self._parts, strict=True):
            if part is not None and each.block in chosen:
                self._copied.append(each)
                self._copies.append(part[0])
        self._copies = list(torch._foreach_mul(self._copies, 1)) if self._copies else []

    def finish(self) -> Look:
        """After the update. A weight that has been given new memory meanwhile is found afresh."""
        parts = [local_part(each.weight) for each in self._copied]
        now = [part[0] for part in parts if part is not None]
        if now and list(map(_form, now)) == list(map(_form, self._copies)):
            torch._foreach_sub_(self._copies, now)
            changes = (part and (copy, part[1]) for part, copy in zip(parts, self._copies, strict=True))
            self._add(UPDATE, zip(self._copied, changes, strict=True))
        return self.look

    def tensors_read(self) -> list[torch.Tensor]:
        return [part[0] for part in self._parts if part]

    def _blocks_to_copy(self) -> set[str]:
        """A large model's take turns, from a place that all ranks agree on."""
        sizes: defaultdict[str, float] = defaultdict(float)
        for each, part in zip(self.members, self._parts, strict=True):
            sizes[each.block] += math.inf if part is None else part[0].numel() * part[0].element_size()
        room = min(map(_room_on, {part[0].device for part in self._parts if part}), default=0.0)
        names, chosen = list(sizes), set()
        first = zlib.crc32(b"%d" % self.look.updates) % len(names)
        for name in names[first:] + names[:first]:
            if sizes[name] <= room:
                room -= sizes[name]
                chosen.add(name)
        return chosen

    def _add(
        self, figure: int, parts: Iterable[tuple[Member, tuple[torch.Tensor, int] | None]], scale: Value = 1.0
    ) -> None:
        alike: defaultdict[Any, list[tuple[torch.Tensor, str, int]]] = defaultdict(list)
        for each, part in parts:
            if part is None:
                self.look.unknown.add((each.block, figure))
            else:
                alike[part[0].device, part[0].dtype].append((part[0], each.block, part[1] * each.flat_shards))
        for (_, dtype), group in alike.items():
            held, blocks, shards = map(list, zip(*group, strict=True))
            wider = {"dtype": torch.float32} if dtype.itemsize == 2 else {}
            norms = torch.stack(torch._foreach_norm(held, 2, **wider))
            self.look.norms.append(Norms(figure, tensors.read_numbers(norms), blocks, shards, scale))


def paid_after(read: list[torch.Tensor]) -> float:
    """The seconds of training that pay for a reading. It is not timed, so that all ranks come to the same figure."""
    arithmetic = sum(each.numel() * (2e-9 if each.is_cpu else 2e-11) for each in read)
    return max(len(read) * _TENSOR_SECONDS / _PYTHON_SHARE, arithmetic / _ARITHMETIC_SHARE)


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _room_on(device: torch.device) -> float:
    if device.type != "cuda":
        return _COPY_BYTES["cpu"]
    return min(_COPY_BYTES["cuda"], torch.cuda.mem_get_info(device)[0] * _FREE_SHARE)
