"""Whether eval mode changes how a model trains."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from otel_train._internal.adapters.torch.model.parameters import layers_of


def is_all_in_eval_mode(model: torch.nn.Module) -> bool:
    """Of the layers that heed it, in the parts that are being trained. False where there are none."""
    frozen: set[int] = set()
    for part in layers_of(model):
        if id(part) not in frozen:
            inner = layers_of(part)
            weights = [each for layer in inner for each in layer._parameters.values() if each is not None]
            if weights and not any(each.requires_grad for each in weights):
                frozen.update(map(id, inner))
    modes = {layer.training for layer in layers_of(model) if id(layer) not in frozen and _heeds_mode(layer)}
    return modes == {False}


def _heeds_mode(layer: Any) -> bool:
    held = vars(layer)
    if issubclass(type(layer), _BatchNorm):
        return bool(held.get("track_running_stats"))
    rates = [held.get("p")] if issubclass(type(layer), _DropoutNd) else [held[name] for name in held if "drop" in name]
    return any(type(rate) is float and rate > 0 for rate in rates)
