"""Under tensor parallelism, scales each product to that of the unsplit model. The core gives each rank its share."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.readers.tensors import is_plain

_WITH_WEIGHTS = ("mm", "addmm", "linear", "convolution", "_convolution")


class Shards:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._whole_output: int | None = None  # the size of the latest DTensor product's, until its layer returns
        self._activations_are_split = False

    def factor(self, name: str, args: tuple[Any, ...], output: Any) -> int | None:
        """None for tensors whose work is not known."""
        special = [each for each in args if isinstance(each, torch.Tensor) and not _has_plain_work(each)]
        if not special:  # attention on this rank's heads, or else a layer that every rank has whole
            return self.ranks if self._activations_are_split and name not in _WITH_WEIGHTS else 1
        if self.ranks == 1 or any(
            not hasattr(each, "device_mesh") or each.device_mesh.size() != self.ranks for each in special
        ):
            return None
        self._whole_output = output.numel()
        return 1  # a DTensor has the whole shape

    def layer_returned(self, output: Any) -> None:
        if self._whole_output is not None and isinstance(output, torch.Tensor):
            with torch._C.DisableTorchFunction():
                self._activations_are_split = output.numel() < self._whole_output
            self._whole_output = None


def _has_plain_work(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or type(tensor).__name__ == "AsyncCollectiveTensor"
