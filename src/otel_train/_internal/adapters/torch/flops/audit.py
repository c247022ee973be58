"""Checks a FLOP count against the autograd graph, which shows what the backward pass really computes."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from otel_train._internal.adapters.torch.flops.formulas import MATRIX_NAME, PRODUCTS
from otel_train._internal.adapters.torch.flops.operators import next_node
from otel_train._internal.core.facts import UNCOUNTABLE

_MAX_RANGES = 50_000


class Audit:
    """Autograd numbers a thread's nodes in order. This holds the ranges of numbers whose work has been counted."""

    def __init__(self) -> None:
        self.unreached: set[int] = set()
        self.idle_updates = 0
        self.on_reaching: dict[int, Callable[[Any], None]] = {}  # by a node's number: what to call with that node
        self._since = next_node()
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._expected: set[int] = set()

    def cover(self, start: int, expected: bool, end: int | None = None) -> bool:
        """Account for the nodes made since `start`. True if a backward pass is now expected to reach them."""
        end = next_node() if end is None else end
        if end <= start:
            return False
        if len(self._starts) >= _MAX_RANGES:
            self._since, self._starts, self._ends, self._expected, self.unreached = start, [], [], set(), set()
        self._starts.append(start)
        self._ends.append(end)
        if expected:
            self._expected.add(start)
            self.unreached.add(start)
            self.idle_updates = 0
        return expected

    def excuse(self, start: int) -> None:
        self._expected.discard(start)
        self.unreached.discard(start)

    def check(self, roots: Iterable[torch.Tensor]) -> int:
        """How many expected ranges the graph reaches, or UNCOUNTABLE if it has matrix work outside them all."""
        pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
        visited, reached, stray = set(pending), set(), False
        while pending:
            node = pending.pop()
            number = node._sequence_nr()
            if number in self.on_reaching:
                self.on_reaching.pop(number)(node)
            at = bisect.bisect(self._starts, number) - 1
            if at >= 0 and number < self._ends[at]:
                reached.add(self._starts[at])
            elif number >= self._since and (_is_a_matrix_name(node.name()) or _is_a_matrix_function(node)):
                stray = True
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in visited:
                    visited.add(earlier)
                    pending.append(earlier)
        self.unreached -= reached
        return UNCOUNTABLE if stray else len(reached & self._expected)


@functools.lru_cache(maxsize=1024)
def _is_a_matrix_name(name: str) -> bool:
    return bool(MATRIX_NAME.search(name))


def _is_a_matrix_function(node: Any) -> bool:
    """Whether it is a custom autograd function that multiplies matrices, or joins a weight matrix and an activation."""
    kind = getattr(node, "_forward_cls", None)
    if kind is None or kind.__module__.startswith("torch."):
        return False
    leaves = [getattr(earlier, "variable", None) for earlier, _ in node.next_functions if earlier is not None]
    has_weights = any(type(leaf) is torch.nn.Parameter and leaf.dim() == 2 for leaf in leaves)
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return (has_weights and any(leaf is None for leaf in leaves)) or (code is not None and _multiplies(code))


@functools.lru_cache(maxsize=256)
def _multiplies(code: CodeType) -> bool:
    by_operator = any(each.argrepr == "@" or "MATRIX" in each.opname for each in dis.get_instructions(code))
    return by_operator or not {"matmul", "linear", "einsum", *PRODUCTS}.isdisjoint(code.co_names)
