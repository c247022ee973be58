"""Counts the tokens of a model call: its ids, less what a mask, the labels or the padding id show to be padding."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from otel_train._internal.core.pending import UNKNOWN, Value, add
from otel_train._internal.readers.tensors import READABLE_DEVICES, capturing, computed, read, unseen_by_modes

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_NOT_TOKENS = re.compile(r"label|mask|position|pos_id|^pos$|type_id|segment|length|edge_index")
_HIDES_WHERE_TRUE = re.compile(r"pad(ding)?_mask$")
_KEEPS_WHERE_TRUE = re.compile(r"(^|attention_|attn_|input_)masks?$")
_LABELS = re.compile(r"(labels?|targets?|y)$")
_NODES_TO_THE_LOSS = 8


def could_be_tokens(name: str, tensor: torch.Tensor) -> bool:
    plain = tensor.dim() == 2 and tensor.dtype in _INDEX_TYPES and not tensor.is_nested
    return plain and not _NOT_TOKENS.search(name)


class TokenInput(NamedTuple):
    """How to count the tokens of one input, given the call's tensors."""

    position: int
    padding_id: PaddingId | None
    mask: int | None
    mask_hides: bool
    labels: int | None
    batch_first: bool | None
    decodes: bool  # it is a decoder's, with one position for each label

    def read(self, tensors: list[torch.Tensor]) -> Value | None:
        ids = tensors[self.position]
        if self.mask is None:
            if self.labels is not None:
                return computed(self.unpadded, ids, tensors[self.labels])
            return ids.numel() if self.padding_id is None else computed(self.unpadded, ids)
        if capturing() or ids.device.type not in READABLE_DEVICES:
            return UNKNOWN
        with unseen_by_modes():
            mask = tensors[self.mask]
            # A floating mask that hides is additive: zero for a real token.
            return read((mask == 0 if self.mask_hides else mask != 0).sum())

    def unpadded(self, ids: torch.Tensor, labels: torch.Tensor | None = None, ignore_index: int = -1) -> float:
        if labels is not None and self.decodes:
            return int((labels >= 0).sum())
        found = 0 if labels is None else by_labels(ids[:, -labels.shape[1] :], labels, ignore_index)
        if not found and self.padding_id is not None:
            if self.batch_first is None:  # either dimension may be a row's
                found = int((ids == self.padding_id.number).sum())
            else:
                found = self.padding_id.count(ids if self.batch_first else ids.t())
        return ids.numel() - found


def token_inputs(
    names: list[str],
    tensors: list[torch.Tensor],
    embedded: dict[int, int | None],
    padding_id: Callable[[int], PaddingId],
    batch_first: bool | None,
) -> list[TokenInput]:
    """`embedded` maps the position of each input that feeds an embedding to that embedding's padding id."""
    dense = [(at, name) for at, name in enumerate(names) if not tensors[at].is_nested]
    masks = [at for at, name in dense if _HIDES_WHERE_TRUE.search(name) or _KEEPS_WHERE_TRUE.search(name)]
    labels = [at for at, name in dense if _LABELS.match(name) and tensors[at].dtype == torch.int64]
    found = []
    for position, number in sorted(embedded.items()):
        shape = tensors[position].shape
        # A square mask may be a causal one that happens to match, unless its name says otherwise.
        mask = next((at for at in masks if tensors[at].shape == shape and not _may_be_causal(names[at], shape)), None)
        if mask is not None:
            masks.remove(mask)
        hides = mask is not None and bool(_HIDES_WHERE_TRUE.search(names[mask]))
        decodes = names[position].startswith("decoder_")
        own = [at for at in labels if tensors[at].shape == shape and at != position]
        own = own if batch_first and (decodes or len(embedded) == 1) else []
        pad = None if number is None else padding_id(number)
        found.append(TokenInput(position, pad, mask, hides, own[0] if own else None, batch_first, decodes))
    return found


def _may_be_causal(name: str, shape: torch.Size) -> bool:
    return shape[0] == shape[1] and name in ("mask", "attn_mask")


def count_tokens(inputs: list[TokenInput], tensors: list[torch.Tensor]) -> Value | None:
    total = None
    for each in inputs:
        total = add(total, each.read(tensors))
    return total


class Unlabelled(NamedTuple):
    """The ids of a call that got neither a mask nor labels. The script's loss may yet show its padding."""

    source: TokenInput
    ids: torch.Tensor

    @classmethod
    def of(cls, inputs: list[TokenInput], tensors: list[torch.Tensor]) -> Unlabelled | None:
        only = inputs[0]
        if len(inputs) > 1 or only.mask is not None or only.labels is not None or not only.batch_first:
            return None
        with unseen_by_modes():
            return cls(only, tensors[only.position].detach())

    def tokens_under(self, loss: torch.Tensor) -> Value | None:
        """None unless the loss is a cross-entropy over these positions, or over all but the first of each row."""
        node = _cross_entropy_under(loss)
        # Reading a saved tensor that has hooks would run them, and so an offload or a recomputation.
        if node is None or getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", True) is not None:
            return None
        try:
            labels, ignore_index = node._saved_target, node._saved_ignore_index
        except RuntimeError:  # it was freed or changed, which `backward` is about to say
            return None
        rows, length = self.ids.shape
        if length < 2 or labels.numel() not in (rows * length, rows * (length - 1)) or not labels.numel():
            return None
        unpadded = functools.partial(self.source.unpadded, ignore_index=ignore_index if ignore_index < 2**63 else -1)
        with unseen_by_modes():
            return computed(unpadded, self.ids, labels.reshape(rows, -1))


def _cross_entropy_under(loss: torch.Tensor) -> Any:
    pending: deque[Any] = deque([loss.grad_fn])
    for _ in range(_NODES_TO_THE_LOSS):
        if not pending or (node := pending.popleft()) is None:
            break
        if type(node).__name__.startswith("NllLoss"):
            return node
        pending.extend(earlier for earlier, _ in node.next_functions if earlier is not None)
    return None


class PaddingId:
    """An embedding's `padding_idx`. Packed rows use the same id between documents, and are trained on it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._is_token = self._is_padding = False

    def count(self, ids: torch.Tensor) -> int:
        """It is padding once it has filled a row's end, unless it has ever stood between other tokens."""
        if self._is_token or not (total := int((found := ids == self.number).sum())):
            return 0
        head, tail = _leading(found), _leading(found.flip(1))
        self._is_token = int((head + tail).clamp(max=ids.shape[1]).sum()) < total
        self._is_padding = self._is_padding or int(torch.maximum(head, tail).max()) > 1
        return total if self._is_padding and not self._is_token else 0


def by_labels(ids: torch.Tensor, labels: torch.Tensor, ignore_index: int = -1) -> int:
    """The ignored labels at the end of each row. Any negative one is ignored, too."""
    if not labels.numel() or (ignore_index < 0 and int(labels[:, -1].min()) >= 0):
        return 0
    ignored = (labels < 0) | (labels == ignore_index)
    tail, last = _leading(ignored.flip(1)), ids[:, -1]
    filled = _leading((ignored & (ids == last[:, None])).flip(1))  # with one id
    is_filled = int(filled.max()) > 1
    # A masked language model ignores most labels, and shifted labels have none for a row's last token.
    is_sparse = int((_leading(ignored) + tail).clamp(max=ids.shape[1]).sum()) < int(ignored.sum())
    if is_sparse or (is_filled and int((tail - filled).max()) <= 1):
        return int(filled[last == last[filled.argmax()]].sum()) * is_filled
    return 0 if bool((tail == 1).all()) else int(tail.sum())


def _leading(flags: torch.Tensor) -> torch.Tensor:
    return flags.cumprod(1).sum(1)
