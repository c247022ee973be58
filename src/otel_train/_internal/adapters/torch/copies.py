"""Finds the parts of a model that may be an averaged or target copy of another part."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch

from otel_train._internal.adapters.torch.parameters import layers_of

_COPY_NAME = re.compile(r"(^|_)(ema|swa|avg|average[ds]?|target|teacher|momentum|shadow|ref|reference|old)(_|$)|_[km]$")


class Copy(NamedTuple):
    """A part that is not trained, and has the structure of one that is."""

    parameters: frozenset[int]
    layers: frozenset[int]
    named_so: bool  # otherwise it may be a frozen layer like any other


def frozen_copies(layers: list[torch.nn.Module], optimized: set[int]) -> list[Copy]:
    """`layers` has each before those inside it."""
    structure: dict[int, int] = {}
    trained: set[int] = set()
    for layer in reversed(layers):
        own = [each for each in layer._parameters.values() if each is not None]
        inner = [id(each) for each in layer._modules.values() if structure.get(id(each))]
        if any(each.requires_grad and id(each) in optimized for each in own) or not trained.isdisjoint(inner):
            trained.add(id(layer))
        if len(inner) == 1 and not own:  # a wrapper, such as `AveragedModel`
            structure[id(layer)] = structure[inner[0]]
        elif own or inner:
            structure[id(layer)] = hash((type(layer), *map(_shape, own), *map(structure.get, inner)))
    originals = {structure[key] for key in trained}
    in_use = {id(each) for layer in layers if id(layer) in trained for each in layer._parameters.values()}
    return [
        _copy(name, part, in_use)
        for layer in layers
        for name, part in (layer._modules.items() if id(layer) in trained else ())
        if part is not None and id(part) not in trained and structure.get(id(part)) in originals
        if not name.isdigit() and name != "original_module"  # one of a stack; and what PEFT counts itself
    ]


def _copy(name: str, part: torch.nn.Module, in_use: set[int]) -> Copy:
    layers = layers_of(part)
    parameters = frozenset(id(each) for layer in layers for each in layer._parameters.values()) - in_use
    named_so = any(
        _COPY_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", each).lower()) for each in (name, type(part).__name__)
    )
    return Copy(parameters, frozenset(map(id, layers)), named_so)


def _shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
