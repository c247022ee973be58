"""Follows one gradient from an update to the next, to see whether anything clears it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from otel_train._internal.adapters.torch.learning.norms import local_part
from otel_train._internal.core.pending import UNKNOWN, Value
from otel_train._internal.readers import tensors

_MAX_PASSES = 256


class FollowedGradient:
    """`.grad.data.zero_()` leaves no trace but the values, so those are read unless the gradient is gone."""

    def __init__(self, weight: Any, name: str) -> None:
        self.name, self._weight = name, weight
        self._address, self.at_update = _address(weight), _norm(weight.grad)
        self._before_passes: list[Value] = []
        self.is_cleared = False

    def before_backward(self) -> None:
        if self.is_cleared or len(self._before_passes) > _MAX_PASSES:
            return
        norm = UNKNOWN if len(self._before_passes) == _MAX_PASSES else _norm(_gradient(self._weight))
        self._before_passes.append(norm)
        self.is_cleared = norm == 0

    def before_passes(self) -> list[Value]:
        """At the next update. Empty where no pass was seen, or the script has put another gradient in its place."""
        return self._before_passes if self.is_cleared or _address(self._weight) == self._address else []


def to_follow(weights: Sequence[Any]) -> Any:
    """The smallest that has a gradient."""
    return next(filter(_address, sorted(weights, key=torch.Tensor.numel)), None)


def _norm(gradient: Any) -> Value:
    if gradient is None:
        return 0.0
    norm = (part := local_part(gradient)) and tensors.read(torch.linalg.vector_norm(part[0].detach()))
    return UNKNOWN if norm is None else norm


def _gradient(weight: Any) -> Any:
    """The first FSDP puts a flat weight's aside while the model runs."""
    return vars(weight).get("_saved_grad_shard") if weight.grad is None else weight.grad


def _address(weight: Any) -> int | None:
    """None for a part of a flat weight too: the first FSDP takes its gradient away and puts it back."""
    is_part_of_flat = hasattr(weight, "_fsdp_flattened") and not hasattr(weight, "_numels")
    if weight.grad is None or weight.grad.is_sparse or is_part_of_flat:
        return None
    return (part := local_part(weight.grad)) and part[0].data_ptr()
