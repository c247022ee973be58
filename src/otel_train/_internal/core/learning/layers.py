"""Each block's norms on the sampled steps, and which of those steps the record gets."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from otel_train._internal.core.learning.notes import GRADIENT, Look, Squares

_KEPT_IN_A_DOUBLING = 16
_BEFORE_TROUBLE = 4


class Layers(NamedTuple):
    step: int
    updates: int
    is_sharded: bool
    near_trouble: bool
    squares: dict[str, Squares]


def is_kept(updates: int) -> bool:
    """The same on every rank, so that a report can join their shards."""
    return not updates % (1 << max(0, updates.bit_length() - _KEPT_IN_A_DOUBLING.bit_length()))


class LayerHistory:
    def __init__(self) -> None:
        self.unsent: list[Layers] = []
        self._recent: deque[Layers] = deque(maxlen=_BEFORE_TROUBLE)  # that were left out

    def add(self, step: int, looks: Sequence[Look]) -> float | None:
        """Takes those of one step. Gives the norm of the whole gradient, where they show it."""
        seen: Counter[str] = Counter()
        squares: dict[str, Squares] = {}
        for look in looks:
            seen.update(look.tensors)
            for name, own in look.squares.items():  # two optimizers may share a block, as Muon and AdamW do
                pairs = zip(squares[name], own, strict=True) if name in squares else ((0.0, each) for each in own)
                squares[name] = [None if one is None or other is None else one + other for one, other in pairs]
        in_all, is_sharded = looks[0].in_all, any(each.is_sharded for each in looks)
        whole = {name: each for name, each in squares.items() if seen[name] == in_all.get(name)}
        layers = Layers(step, looks[0].updates, is_sharded, looks[0].is_extra, whole)
        if layers.near_trouble:
            self.keep_recent()
        (self.unsent if layers.near_trouble or is_kept(layers.updates) else self._recent).append(layers)
        if is_sharded or seen != Counter(in_all) or any(each.has_gradients_in_doubt for each in looks):
            return None
        gradients = [found for look in looks for each in look.squares.values() if (found := each[GRADIENT]) is not None]
        return math.sqrt(sum(gradients)) if gradients else None

    def keep_recent(self) -> None:
        self.unsent += [each._replace(near_trouble=True) for each in self._recent]
        self._recent.clear()
