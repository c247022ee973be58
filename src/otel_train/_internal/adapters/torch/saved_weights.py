"""Whether a save has weights, and whether they were finite. A finite loss before the update does not show that."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.training import Training, parameters_of
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import runs
from otel_train._internal.util import stored

_LARGE = 1e4  # a weight beyond it may be what makes the next loss overflow
_MAX_DEPTH, _MAX_ITEMS = 4, 200
_WEIGHT = re.compile(r"(^|\.)(weight|bias)(_\w+)?$")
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


def holds_weights(saved: object) -> bool | None:
    """True for a model or its state dict, also inside something else. False where it can't have any."""
    level, is_doubtful = [saved], False
    for _ in range(_MAX_DEPTH):
        inside: list[object] = []
        for each in level[:_MAX_ITEMS]:
            if issubclass(type(each), torch.nn.Module) or _is_a_state_dict(table := stored.table(each)):
                return True
            if table is not None and dict.__contains__(table, "param_groups"):  # an optimizer's
                continue
            if (items := stored.sequence(each) if table is None else iter(dict.values(table))) is not None:
                inside += itertools.islice(items, _MAX_ITEMS)
            elif not (each is None or issubclass(type(each), str | int | float)):
                is_doubtful = True
        level, is_doubtful = inside, is_doubtful or len(level) > _MAX_ITEMS
    return None if is_doubtful or level else False


def _is_a_state_dict(table: dict[Any, Any] | None) -> bool:
    if table is None:
        return False
    items = itertools.islice(dict.items(table), _MAX_ITEMS)
    names = [name for name, value in items if type(name) is str and issubclass(type(value), torch.Tensor)]
    return bool(names) and ("_metadata" in stored.attributes(table) or any(map(_WEIGHT.search, names)))
