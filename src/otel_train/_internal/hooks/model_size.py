"""Counts the parameters of a model that the script or a trainer hands over."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from otel_train._internal.core.facts import Parameter


def count_parameters(model: Any) -> Parameter | None:
    if not hasattr(model, "parameters") and not hasattr(model, "count_params"):
        raise TypeError(
            f"otel_train.init(model=...): expected parameters() or count_params(), which {type(model).__name__} lacks"
        )
    try:
        if hasattr(model, "count_params"):
            trainable = getattr(model, "trainable_weights", None)
            return Parameter(int(model.count_params()), None if trainable is None else _size(trainable))
        parameters = list(model.parameters())
        if any(hasattr(each, "_is_flat_param") or hasattr(each, "_fsdp_flattened") for each in parameters):
            return None  # FSDP shows only this rank's shard; the hooks count the whole model
        known = all(hasattr(each, "requires_grad") for each in parameters)
        return Parameter(_size(parameters), _size(each for each in parameters if each.requires_grad) if known else None)
    except (RuntimeError, ValueError):  # its layers are not built yet
        return None


def _size(parameters: Iterable[Any]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)
