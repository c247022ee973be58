"""Counts the FLOPs of a real model call by watching its operators go by. Nothing is run twice."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from otel_train.core.facts import UNCOUNTABLE
from otel_train.diagnostics import fault
from otel_train.instrumentation.torch.devices import compute_type
from otel_train.instrumentation.torch.flop_formulas import FORMULAS, MATRIX_NODE, MATRIX_OPERATOR, OPAQUE_NODE
from otel_train.readings.tensors import PLAIN_TYPES

_HARMLESS_LIBRARIES = {
    "prim",
    "profiler",
    "c10d",
    "_c10d_functional",
    "c10d_functional",
    "fsdp",
    "torchvision",
}


class OperatorWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, token_candidates: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.flops: Counter[str | None] = Counter()  # by compute type
        self.operators = self.graph_operations = 0
        self.unknown: str | None = None
        self.embedded: dict[int, int | None] = {}  # input's position: the padding id of its embedding
        # Integer tensors made from an input, held so that their ids stay theirs until the call ends.
        self._derived = {id(tensor): (position, tensor) for position, tensor in token_candidates.items()}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would give up for good on anything first compiled within the call

    @classmethod
    def is_infra_mode(cls) -> bool:
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")  # the same, for older releases

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators += 1
        try:
            self._note(func, args, result)
        except Exception as error:
            self.unknown = f"{func} could not be counted"
            fault("counting FLOPs", error)
        return result

    def _note(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        library, name = getattr(func, "namespace", ""), func.__name__.partition(".")[0]
        if library != "aten":
            if library not in _HARMLESS_LIBRARIES or MATRIX_OPERATOR.search(name):
                self.unknown = f"the cost of {func} is unknown"
        elif name in FORMULAS:
            self._count(name, args, result)
        elif MATRIX_OPERATOR.search(name):
            self.unknown = f"the cost of {func} is unknown"
        elif self._derived and args:
            self._follow_tokens(name, args, result)

    def _count(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if any(type(each) not in PLAIN_TYPES or each.layout != torch.strided or each.is_nested for each in tensors):
            self.unknown = "the model has sharded, sparse or other special tensors"
            return
        # Only inside an autograd function, or under inference mode, is forward-mode differentiation off too.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self.unknown = "the model does matrix work inside a custom autograd function"
            return
        cost = FORMULAS[name](args, result)
        differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if name == "_cudnn_rnn":
            differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in (args[0], *args[1]))
        kind = compute_type(cost.operand.dtype, cost.operand.device, "conv" in name or "rnn" in name)
        self.flops[kind] += cost.forward + (cost.backward if differentiated else 0)
        self.graph_operations += differentiated

    def _follow_tokens(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name == "embedding":
            if (source := self._derived.get(id(args[1]))) is not None:
                padding_id = args[2] if len(args) > 2 and args[2] >= 0 else None
                self.embedded.setdefault(source[0], padding_id)
            return
        operands = args[0] if isinstance(args[0], list | tuple) else args[:1]
        source = next((self._derived[id(each)] for each in operands if id(each) in self._derived), None)
        for made in result if isinstance(result, list | tuple) else (result,):
            if source and isinstance(made, torch.Tensor) and made.dtype in (torch.int64, torch.int32):
                self._derived[id(made)] = (source[0], made)


def matrix_operations_in_graph(roots: list[torch.Tensor]) -> int:
    """What the backward pass will really go through, to check that the counted calls were all of it."""
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    visited, found = set(pending), 0
    while pending:
        node = pending.pop()
        name = type(node).__name__
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if OPAQUE_NODE.search(name):
                return UNCOUNTABLE
        elif MATRIX_NODE.match(name):
            found += 1
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in visited:
                visited.add(earlier)
                pending.append(earlier)
    return found
