"""The names of the trained models' weights, and the blocks that those are grouped in."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from otel_train._internal.adapters.torch.model.parameters import as_sharded, layers_of
from otel_train._internal.util.diagnostics import printable

_MAX_BLOCKS, _FEW_BLOCKS = 100, 4
_MAX_LISTED = 256
_WRAPPERS = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
_CHOICES = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict


class Weight(NamedTuple):
    """It holds no reference to the tensor: PyTorch refuses to swap one that has even a weak one."""

    model: int
    path: tuple[str, ...]  # of its module
    key: str
    layer: weakref.ref[torch.nn.Module]
    is_in_a_leaf: bool
    is_a_choice: bool  # one of several experts or heads, perhaps
    flat_shards: int  # under the first FSDP

    @property
    def parts(self) -> tuple[str, ...]:
        return self.path if self.key == "_flat_param" and self.path else (*self.path, self.key)

    @property
    def module(self) -> str:
        return joined(self.path if self.is_in_a_leaf and self.path else self.parts)

    def tensor(self) -> Any:
        layer = self.layer()
        return None if layer is None else layer._parameters.get(self.key)


def joined(parts: Sequence[str]) -> str:
    return printable(".".join(parts), 120)


def weights_of(models: Sequence[torch.nn.Module], optimized: set[int], may_lack_one: bool) -> dict[int, Weight]:
    """By their ids. With several models, or one that is yet to be called, a name begins with its model's class."""
    walked = sorted((list(_walk(model)) for model in models), key=len, reverse=True)
    walked = [each for each in walked if not optimized.isdisjoint(dict(each))]  # the others are of earlier runs
    every = (optimized if may_lack_one else set()).union(*map(dict, walked))
    is_alone = bool(walked) and every <= dict(walked[0]).keys()
    found: dict[int, Weight] = {}
    labels: Counter[str] = Counter()
    kinds = {id(model): type(model).__name__ for model in models}
    for own in walked:
        if new := [(key, weight) for key, weight in own if key not in found]:
            labels[kind := kinds[new[0][1].model]] += 1
            prefix = () if is_alone and not found else (kind + f"#{labels[kind]}" * (labels[kind] > 1),)
            for key, weight in new:
                found.setdefault(key, weight._replace(path=(*prefix, *weight.path)))
    return found


def _walk(model: torch.nn.Module) -> Iterator[tuple[int, Weight]]:
    seen: set[int] = set()
    tensors, weights = [], []
    pending: list[tuple[Any, tuple[str, ...], bool, int]] = [(model, (), False, 1)]
    while pending:
        layer, path, is_a_choice, shards = pending.pop()
        if layer is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        if (handle := vars(layer).get("_handle")) is not None and hasattr(handle, "flat_param"):
            shards = handle.world_size if handle.uses_sharded_strategy else 1
        is_a_choice = is_a_choice or issubclass(type(layer), _CHOICES)
        for key, tensor in layer._parameters.items():
            if tensor is not None:
                tensors.append(tensor)
                weights.append(
                    Weight(id(model), path, key, weakref.ref(layer), not layer._modules, is_a_choice, shards)
                )
        inner = [(each, path if name in _WRAPPERS else (*path, name)) for name, each in layer._modules.items()]
        pending += [
            (each, where, is_a_choice, shards) for each, where in reversed([*inner, *_unregistered(layer, path)])
        ]
    yield from zip(map(id, as_sharded(tensors, layers_of(model))), weights, strict=True)


def _unregistered(layer: torch.nn.Module, path: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Layers in a plain list, which `parameters()` leaves out."""
    for name, held in vars(layer).items():
        if type(held) in (list, tuple, dict) and held and not name.startswith("_"):
            items = held.items() if type(held) is dict else enumerate(held)
            for key, each in itertools.islice(items, _MAX_LISTED):
                if type(key) in (str, int) and issubclass(type(each), torch.nn.Module) and "_modules" in vars(each):
                    yield each, (*path, name, str(key))


def blocks_of(weights: dict[int, Weight]) -> dict[int, str]:
    """A block is an entry of the outermost list of layers, such as `layers.3`, or else a single module."""
    for depth in 1, 2:
        found = {key: _block(weight, depth) for key, weight in weights.items()}
        if len(names := list(dict.fromkeys(found.values()))) >= _FEW_BLOCKS:
            break
    if len(names) <= _MAX_BLOCKS:
        return found
    size = math.ceil(len(names) / _MAX_BLOCKS)
    groups = (names[at : at + size] for at in range(0, len(names), size))
    merged = {name: " to ".join(dict.fromkeys([group[0], group[-1]])) for group in groups for name in group}
    return {key: merged[name] for key, name in found.items()}


def _block(weight: Weight, depth: int) -> str:
    numbered = [at for at, part in enumerate(weight.path) if part.isdigit()]
    return joined(weight.path[: numbered[depth - 1] + 1]) if len(numbered) >= depth else weight.module
