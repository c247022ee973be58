"""The matrix work of a custom autograd function, such as a fused loss.

No formula gives its backward cost: it may take the gradients in its forward pass, or compute a product again in its
backward pass. So both are watched, and a product that is computed again is left out.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from otel_train._internal.adapters.torch.flops.count import Count
from otel_train._internal.adapters.torch.flops.formulas import PRODUCTS

CUSTOM_FUNCTION = "the model does matrix work inside a custom autograd function"


class Origins:
    """Names the memory that an operand is a view or a cast of. An address would be used again by later tensors."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._known: weakref.WeakKeyDictionary[Any, tuple[int, int, bool]] = weakref.WeakKeyDictionary()

    def of(self, tensor: torch.Tensor) -> tuple[int, int, bool]:
        """A number for the memory, the offset in it, and whether it needs a gradient."""
        number, offset, grad = self._known.setdefault(tensor.untyped_storage(), (next(self._numbers), 0, False))
        return number, offset + int(tensor.storage_offset()), grad or tensor.requires_grad

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        self._known[copy.untyped_storage()] = self.of(source)


class FunctionCount(Count):
    """The backward cost of one call. It stays unknown unless its backward pass is watched."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self.unknown, self.origins = CUSTOM_FUNCTION, origins
        self.needs_gradient = False
        self._operands: set[Hashable] = set()
        self._roles: dict[Hashable, set[Hashable]] = {}  # by memory: its side in a product, and how it is turned
        self._backward_seen = False

    def add_forward(self, name: str, args: tuple[Any, ...]) -> None:
        operands = args[PRODUCTS[name] :][:2]
        self._operands.update(self._keys(operands))
        origins = [self.origins.of(each) for each in operands]
        self.needs_gradient = self.needs_gradient or any(grad for _, _, grad in origins)
        if origins[0][0] != origins[1][0]:
            for side, (operand, origin) in enumerate(zip(operands, origins, strict=True)):
                self._roles.setdefault(origin[:2], set()).add((side, operand.stride(-1) == 1))

    def add_backward(self, name: str, args: tuple[Any, ...], flops: int) -> None:
        if self._operands.isdisjoint(self._keys(args[PRODUCTS[name] :][:2])):
            self.backward, self._backward_seen = self.backward + flops, True

    def close(self, countable: bool) -> None:
        # With no product in the backward pass, the gradients come from the forward pass or from a kernel of its own.
        took_gradients_early = any(len(roles) > 1 for roles in self._roles.values())
        if countable and (self._backward_seen or took_gradients_early):
            self.unknown = None
        self.closed = True

    def _keys(self, operands: tuple[Any, ...]) -> list[Hashable]:
        shapes = tuple(each.shape for each in operands)
        return [(side, shapes, each.stride(-1) == 1, self.origins.of(each)[:2]) for side, each in enumerate(operands)]
