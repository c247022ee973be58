"""Whether the weights were finite when they were saved. A finite loss before the update does not show that."""

from __future__ import annotations

import math

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.training import Training, parameters_of
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import runs

_LARGE = 1e4  # a weight beyond it may be what makes the next loss overflow
_FEW = 2**18  # so many weights take less time to look at than any save does


@dynamo.hidden
def weights_are_finite(training: Training, saved_bytes: int) -> bool | None:
    """None where that can't be told cheaply: on a device, in shards, or for a file too small to hold them."""
    optimizers = [known.reference() for known in list(training.optimizers.values()) if known.run == runs.active_run]
    weights = [each for optimizer in optimizers for each in parameters_of(optimizer)]
    with tensors.unseen_by_modes(), torch.no_grad():
        if not all(map(_is_readable, weights)) or not 0 < sum(map(torch.numel, weights)) <= max(saved_bytes, _FEW):
            return None
        try:
            extremes = [float(bound) for each in weights if each.numel() for bound in torch.aminmax(each)]
        except RuntimeError:  # a type with no such kernel
            return None
    if any(map(math.isnan, extremes)):
        return False
    return True if max(map(abs, extremes)) < _LARGE else None


def _is_readable(weight: torch.Tensor) -> bool:
    is_plain = tensors.is_plain(weight) and weight.is_cpu and weight.is_floating_point()
    return is_plain and bool(weight.untyped_storage().size() or not weight.numel())  # a sharding may have freed it
