"""Keeps track of the weights that have never had a gradient, and of those that have one and no optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from otel_train._internal.adapters.torch.learning.digests import checksums
from otel_train._internal.adapters.torch.learning.names import Weight, joined
from otel_train._internal.adapters.torch.model.info import is_named_as_a_copy
from otel_train._internal.core.pending import Numbers


class Suspects:
    """Of one optimizer. While there are any with no gradient, each update is looked at: a head may get one seldom."""

    def __init__(self) -> None:
        self.without_gradient: dict[int, Any] = {}
        self._trained: set[int] = set()
        self._strays: dict[int, list[Numbers]] = {}  # with a checksum from when each was first seen
        self._changing: dict[int, list[Numbers]] = {}  # a later one
        self._by_hand: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self.without_gradient or self._strays)

    def glance(self, optimizers_have_changed: bool) -> bool:
        """Whether any is cleared: by its first gradient, or since an optimizer may have taken it."""
        if were_strays := optimizers_have_changed and bool(self._strays):
            self._strays, self._changing = {}, {}
        found = [key for key, each in self.without_gradient.items() if each.grad is not None or not each.requires_grad]
        for key in found:
            self._trained.update([key] * self.without_gradient.pop(key).requires_grad)
        return bool(found) or were_strays

    def look(self, held: list[Any], names: dict[int, Weight], optimized: set[int], called: Collection[int]) -> None:
        self._trained.update(id(each) for each in held if each.grad is not None)
        self.without_gradient = {
            id(each): each
            for each in held
            if self._trained and id(each) not in self._trained and id(each) in names and each.numel()
            if not _is_left_out_on_purpose(names[id(each)], called)
        }
        models = {names[key].model for key in map(id, held) if key in names}
        others = {key: each.tensor() for key, each in names.items() if key not in optimized and each.model in models}
        strays = {
            key: each
            for key, each in others.items()
            if id(each) == key and each.requires_grad and each.is_leaf and each.grad is not None
            if not any(map(is_named_as_a_copy, names[key].path))
        }
        # The script may update a weight by hand, or by an optimizer that is not PyTorch's.
        for key, later in self._changing.items():
            if all(each.poll() for each in later) and _values(later) != _values(self._strays[key]):
                self._by_hand.add(key)
        self._changing = {key: checksums([each]) for key, each in strays.items() if key not in self._by_hand}
        self._strays = {key: self._strays.get(key, now) for key, now in self._changing.items() if now}
        self._changing = {key: self._changing[key] for key in self._strays}

    def named(self, names: dict[int, Weight], called: Collection[int]) -> tuple[list[str], list[str], list[str]]:
        """The modules that are cut off, those that are never called, and those that are in no optimizer."""
        idle = _modules(self.without_gradient, names)
        cut_off = [name for name, weights in idle.items() if any(_was_called(each, called) for each in weights)]
        return cut_off, [name for name in idle if name not in cut_off], list(_modules(self._strays, names))


def _values(sums: list[Numbers]) -> list[object]:
    return [each.values for each in sums]


def _was_called(weight: Weight, called: Collection[int]) -> bool:
    return weight.is_in_a_leaf and id(weight.layer()) in called


def _is_left_out_on_purpose(weight: Weight, called: Collection[int]) -> bool:
    """A teacher, a frozen body in eval mode, or an expert that no sample has chosen."""
    layer = weight.layer()
    is_idle_choice = weight.is_a_choice and not _was_called(weight, called)
    return layer is None or not layer.training or is_idle_choice or any(map(is_named_as_a_copy, weight.path))


def _modules(keys: Iterable[int], names: dict[int, Weight]) -> dict[str, list[Weight]]:
    """Each weight under the outermost module that has no other kind."""
    if not (chosen := [names[key] for key in keys if key in names]):
        return {}
    trainable = (each for each in names.values() if getattr(each.tensor(), "requires_grad", False))
    own, every = (
        Counter(each.parts[:depth] for each in group for depth in range(1, len(each.parts) + 1))
        for group in (chosen, trainable)
    )
    found: dict[str, list[Weight]] = {}
    for each in chosen:
        outer = (each.parts[:depth] for depth in range(1, len(each.parts)))
        found.setdefault(joined(next((path for path in outer if own[path] >= every[path]), each.parts)), []).append(
            each
        )
    return found
