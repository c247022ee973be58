"""What a model's input says about samples and tokens."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from otel_train._internal.core.pending import UNKNOWN, Value, add
from otel_train._internal.readers.tensors import READABLE_DEVICES, capturing, read, unseen_by_modes
from otel_train._internal.util import stored

_MAX_DEPTH = 3
_MAX_ITEMS = 32
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_NOT_TOKENS = re.compile(r"label|mask|position|pos_id|^pos$|type_id|segment|length")
_HIDES_WHERE_TRUE = re.compile(r"pad(ding)?_mask$")
_KEEPS_WHERE_TRUE = re.compile(r"(^|attention_|attn_|input_)masks?$")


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
    entries = itertools.islice(dict.items(table), _MAX_ITEMS) if (table := stored.table(value)) is not None else ()
    return [(key if type(key) is str else "", item) for key, item in entries]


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
            key.append(type(value))
            tensors.extend(tensor for _, tensor in named_tensors("", value))
    for tensor in tensors:
        key += type(tensor), None if tensor.is_nested else tensor.shape, tensor.requires_grad
    return tensors, key


def input_names(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """A name for each tensor of `flat_inputs`."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError, AttributeError):
        names = []
    named = [*zip(names + [""] * len(args), args, strict=False), *kwargs.items()]
    return [inner.lower() for name, value in named for inner, _ in named_tensors(name, value)]


def rows(tensors: list[torch.Tensor], args: tuple[Any, ...], batch_first: bool | None) -> int | None:
    """Samples in the input. `batch_first` is None where the model's layers don't show which dimension is the batch."""
    if args and issubclass(type(args[0]), PackedSequence):
        return None  # its batch size is in the data, and differs between inputs of one shape
    first = next((tensor for tensor in tensors if tensor.dim() > 0), None)
    if first is None or first.is_nested or batch_first is None:
        return None
    if first.dim() == 1 and first.is_floating_point():
        return None  # as likely one sample's features as a batch
    return first.shape[0] if batch_first or first.dim() < 2 else first.shape[1]


def could_be_tokens(name: str, tensor: torch.Tensor) -> bool:
    plain = tensor.dim() == 2 and tensor.dtype in _INDEX_TYPES and not tensor.is_nested
    return plain and not _NOT_TOKENS.search(name)


class TokenInput(NamedTuple):
    """How to count the tokens of one input, given the call's tensors."""

    position: int
    padding_id: int | None
    mask: int | None
    mask_hides: bool

    def read(self, tensors: list[torch.Tensor]) -> Value | None:
        ids = tensors[self.position]
        if self.mask is None and self.padding_id is None:
            return ids.numel()
        if capturing() or ids.device.type not in READABLE_DEVICES:
            return UNKNOWN
        with unseen_by_modes():
            if self.mask is None:
                return read(ids.ne(self.padding_id or 0).sum())
            mask = tensors[self.mask]
            # A floating mask that hides is additive: zero for a real token.
            return read((mask == 0 if self.mask_hides else mask != 0).sum())


def token_inputs(names: list[str], tensors: list[torch.Tensor], embedded: dict[int, int | None]) -> list[TokenInput]:
    """`embedded` maps the position of each input that feeds an embedding to that embedding's padding id."""
    masks = [
        position
        for position, name in enumerate(names)
        if (_HIDES_WHERE_TRUE.search(name) or _KEEPS_WHERE_TRUE.search(name)) and not tensors[position].is_nested
    ]
    found = []
    for position, padding_id in sorted(embedded.items()):
        # A square mask may be a causal one that happens to match, unless its name says otherwise.
        fitting = [
            each
            for each in masks
            if tensors[each].shape == tensors[position].shape and not _may_be_causal(names[each], tensors[each])
        ]
        mask = fitting[0] if fitting else None
        if mask is not None:
            masks.remove(mask)
        hides = mask is not None and bool(_HIDES_WHERE_TRUE.search(names[mask]))
        found.append(TokenInput(position, padding_id, mask, hides))
    return found


def _may_be_causal(name: str, mask: torch.Tensor) -> bool:
    return mask.shape[0] == mask.shape[1] and name in ("mask", "attn_mask")


def count_tokens(inputs: list[TokenInput], tensors: list[torch.Tensor]) -> Value | None:
    total = None
    for each in inputs:
        total = add(total, each.read(tensors))
    return total
