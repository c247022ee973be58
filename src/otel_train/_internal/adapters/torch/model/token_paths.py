"""Follows a watched call's integer inputs, to see which of them reach an embedding."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.readers.tensors import is_plain

TOKEN_OPERATORS = ("embedding", "_to_copy", "clone", "cat")  # the last three are how tokens get there, beside views


class TokenPaths:
    def __init__(self, candidates: dict[int, torch.Tensor]) -> None:
        self.embedded: dict[int, int | None] = {}  # input's position: the padding id of its embedding
        self._sources = list(candidates.items())  # each input, and each copy made of one

    def follow(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name == "embedding":
            if (position := self._source_of(args[1])) is not None:
                self.embedded.setdefault(position, args[2] if len(args) > 2 and args[2] >= 0 else None)
        elif self._sources and result.dtype in (torch.int64, torch.int32):
            positions = map(self._source_of, args[0] if name == "cat" else args[:1])
            self._sources += [(position, result) for position in positions if position is not None][:1]

    def _source_of(self, tensor: Any) -> int | None:
        """The position of the input that this tensor is, views or copies."""
        if hasattr(type(tensor), "placements"):  # a tensor-parallel embedding is given a DTensor
            tensor = tensor._local_tensor
        if not is_plain(tensor):
            return None
        share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
        sharing = [(at, each) for at, each in self._sources if is_plain(each) and share_memory(each, tensor)]
        # Inputs and targets are often two views of one tensor.
        sharing.sort(key=lambda each: (each[1].storage_offset() != tensor.storage_offset(), each[1] is not tensor))
        return sharing[0][0] if sharing else None
