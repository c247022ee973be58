"""The hyperparameters of an optimizer's groups, which may override its defaults."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.core.facts import Attribute
from otel_train._internal.core.trained import MAX_GROUPS

_NAMES = ("lr", "momentum", "weight_decay", "betas", "eps")


def hyperparameters_of(optimizer: Any) -> dict[str, Attribute]:
    """Those of the group with the most weights. Where groups differ, each one's own too."""
    found: dict[str, Attribute] = {"name": type(optimizer).__name__}
    groups = sorted(enumerate(optimizer.param_groups), key=lambda each: -_size(each[1]))
    for name in _NAMES:
        values = {
            index: _shown(group.get("initial_lr" if name == "lr" and "initial_lr" in group else name))
            for index, group in groups
        }
        known = {index: value for index, value in values.items() if value is not None}
        if groups and groups[0][0] in known:
            found[name] = known[groups[0][0]]
        if len(set(known.values())) > 1:
            found.update({f"group.{index}.{name}": known[index] for index in sorted(known) if index < MAX_GROUPS})
    return found


def _size(group: dict[str, Any]) -> int:
    return sum(each.numel() for each in group["params"] if not torch.nn.parameter.is_lazy(each))


def _shown(value: Any) -> Attribute | None:
    if isinstance(value, int | float):
        return float(value)
    is_floats = isinstance(value, tuple | list) and all(isinstance(item, float) for item in value)
    return str(list(value)) if is_floats else None
