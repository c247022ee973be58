"""The tensors in a model's input, and how many samples they are."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from otel_train._internal.util import stored

_MAX_DEPTH = 3
_MAX_ITEMS = 32
_IMAGES = re.compile(r"(?i)images|imgs")
_CHANNELS = (1, 3)


def named_tensors(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in tuples, lists, mappings and dataclasses, each with the innermost name that it has."""
    if issubclass(type(value), torch.Tensor):
        yield name, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from named_tensors(key or name, item, depth + 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    if (items := stored.sequence(value)) is not None:
        return list(zip(getattr(type(value), "_fields", None) or [""] * _MAX_ITEMS, items, strict=False))
    table = stored.table(value)
    if table is None and any(base.__module__.startswith("torch_geometric.data") for base in type(value).__mro__):
        table = _stores_of_graph(stored.attributes(value))
    entries = () if table is None else itertools.islice(dict.items(table), _MAX_ITEMS)
    return [(key if type(key) is str else "", item) for key, item in entries]


def _stores_of_graph(held: dict[str, Any]) -> dict[Any, Any]:
    """Those of PyTorch Geometric: one, or one for each type of node and of edge."""
    stores = {"": held.get("_store"), **held.get("_node_store_dict", {}), **held.get("_edge_store_dict", {})}
    return {name: stored.attributes(store).get("_mapping") for name, store in stores.items()}


def flat_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """The tensors among the arguments, and whatever about the arguments may change the work done."""
    tensors: list[torch.Tensor] = []
    key: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()):
        if issubclass(type(value), torch.Tensor):
            tensors.append(value)
        elif value is None or type(value) is bool:
            key.append(value)
        else:
            key += type(value), len(value) if type(value) is list else None
            tensors.extend(tensor for _, tensor in named_tensors("", value))
    for tensor in tensors:
        key += type(tensor), None if tensor.is_nested else tensor.shape, tensor.requires_grad
    return tensors, key


def named_arguments(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError, AttributeError):
        names = []
    return [*zip(names + [""] * len(args), args, strict=False), *kwargs.items()]


def tensor_names(arguments: list[tuple[str, Any]]) -> list[str]:
    """A name for each tensor of `flat_inputs`."""
    return [inner.lower() for name, value in arguments for inner, _ in named_tensors(name, value)]


def rows(
    names: list[str], tensors: list[torch.Tensor], arguments: list[tuple[str, Any]], batch_first: bool | None
) -> int | None:
    """Samples in the input. `batch_first` is None where the model's layers don't show which dimension is the batch."""
    kinds = [type(value) for _, value in arguments]
    if any(issubclass(kind, PackedSequence) or kind.__module__.startswith("dgl.") for kind in kinds):
        return None  # its batch size is in the data, and differs between inputs of one shape
    if "edge_index" in names:  # the rows of a graph's tensors are its nodes
        return tensors[names.index("ptr")].numel() - 1 if "ptr" in names else None
    first = next((tensor for tensor in tensors if tensor.dim() > 0), None)
    if first is None or first.is_nested or batch_first is None:
        return None
    if (found := next(filter(None, (_list_around(first, *each) for each in arguments)), None)) is not None:
        name, items = found
        is_image = first.dim() == 3 and first.shape[0] in _CHANNELS
        if (is_image and stored.table(items[0]) is not None) or (first.dim() == 3 and _IMAGES.search(name)):
            return len(items)
        # Else its items are either samples, or several batches of the same samples.
        firsts = (next(named_tensors("", item), ("", first))[1] for item in items[:_MAX_ITEMS])
        if is_image or first.dim() == 1 or len({each.shape[:1] for each in firsts if not each.is_nested}) > 1:
            return None
    if first.dim() == 1 and first.is_floating_point():
        return None  # as likely one sample's features as a batch
    return first.shape[0] if batch_first or first.dim() < 2 else first.shape[1]


def _list_around(tensor: torch.Tensor, name: str, value: Any, depth: int = 0) -> tuple[str, list[Any]] | None:
    """The outermost list that holds the tensor, with its name. A tuple mostly holds different inputs instead."""
    if issubclass(type(value), list) or (type(value) is tuple and _IMAGES.search(name)):
        holds = any(each is tensor for _, each in named_tensors("", value))
        return (name, list(stored.sequence(value) or ())) if holds else None
    inner = (_list_around(tensor, key or name, item, depth + 1) for key, item in _items(value) if depth < _MAX_DEPTH)
    return next(filter(None, inner), None)


def possible_batch_sizes(tensors: list[torch.Tensor]) -> frozenset[int]:
    leading = [tensor.shape[:2] for tensor in tensors if not tensor.is_nested]
    return frozenset(size for shape in leading for size in (*shape, shape.numel()))
