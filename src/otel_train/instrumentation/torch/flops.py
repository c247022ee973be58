"""Counts the FLOPs of a real model call as its matrix operators go by. Nothing is run twice."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from otel_train.core.facts import UNCOUNTABLE
from otel_train.diagnostics import fault
from otel_train.instrumentation.torch import dynamo, operators
from otel_train.instrumentation.torch.devices import compute_type
from otel_train.instrumentation.torch.flop_formulas import FORMULAS, MATRIX_NODE, MATRIX_OPERATOR, OPAQUE_NODE
from otel_train.readings.tensors import PLAIN_TYPES

COMPILED = "counting would disturb torch.compile"
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_COPIES = ("_to_copy", "clone", "cat")  # the ways, beside views, in which tokens reach their embedding


def _is_watched(name: str) -> bool:
    matrix_work = name in FORMULAS or (MATRIX_OPERATOR.search(name) and "backward" not in name)
    return bool(matrix_work) or name == "embedding" or name in _COPIES


def can_watch() -> bool:
    return operators.prepare(_is_watched)


class OperatorWatch:
    def __init__(self, token_candidates: dict[int, torch.Tensor]) -> None:
        self.flops: Counter[str | None] = Counter()  # by compute type
        self.operators = self.graph_operations = 0
        self.unknown: str | None = None
        self.embedded: dict[int, int | None] = {}  # input's position: the padding id of its embedding
        self._sources = list(token_candidates.items())  # each input, and each copy made of one
        self._compile: Any = None

    @dynamo.hidden
    def start(self) -> None:
        # Code compiled during the watch would be guarded on it, and compiled again afterwards.
        compile = self._compile = torch.compile

        def stop_and_compile(*args: Any, **kwargs: Any) -> Any:
            self.stop()
            self.unknown = COMPILED
            return compile(*args, **kwargs)

        torch.compile = stop_and_compile
        operators.start(self._observe)

    @dynamo.hidden
    def stop(self) -> None:
        if self._compile is not None:
            operators.stop()
            torch.compile, self._compile = self._compile, None

    def _observe(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        self.operators += 1
        try:
            if torch._C._are_functorch_transforms_active():
                self.unknown = "the model uses torch.func transforms"
            elif name in FORMULAS:
                self._count(name, args, result)
            elif name == "embedding":
                if (position := self._source_of(args[1])) is not None:
                    self.embedded.setdefault(position, args[2] if len(args) > 2 and args[2] >= 0 else None)
            elif name not in _COPIES:
                self.unknown = f"the cost of aten::{name} is unknown"
            elif self._sources and result.dtype in (torch.int64, torch.int32):
                positions = map(self._source_of, args[0] if name == "cat" else args[:1])
                self._sources += [(position, result) for position in positions if position is not None][:1]
        except Exception as error:
            self.unknown = f"aten::{name} could not be counted"
            fault("counting FLOPs", error)

    def _count(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if not all(_is_plain(each) for each in args if isinstance(each, torch.Tensor)):
            self.unknown = "the model has sharded, sparse or other special tensors"
            return
        # Only inside an autograd function, or under inference mode, is forward-mode differentiation off too.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self.unknown = "the model does matrix work inside a custom autograd function"
            return
        output = result[0] if isinstance(result, tuple) else result
        forward, backward = FORMULAS[name](args, output)
        kind = compute_type(output.dtype, output.device, by_cudnn="conv" in name or "rnn" in name)
        self.flops[kind] += forward + (backward if output.requires_grad else 0)
        self.graph_operations += output.requires_grad

    def _source_of(self, tensor: Any) -> int | None:
        """The position of the input that this tensor is, views or copies."""
        if not _is_plain(tensor):
            return None
        sharing = [(at, each) for at, each in self._sources if _is_plain(each) and _share_memory(each, tensor)]
        # Inputs and targets are often two views of one tensor.
        sharing.sort(key=lambda each: (each[1].storage_offset() != tensor.storage_offset(), each[1] is not tensor))
        return sharing[0][0] if sharing else None


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def matrix_operations_in_graph(roots: list[torch.Tensor]) -> int:
    """What the backward pass will really go through, to check that the counted calls were all of it."""
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    visited, found = set(pending), 0
    while pending:
        node = pending.pop()
        name = node.name()
        if MATRIX_NODE.fullmatch(name):
            found += 1
        elif OPAQUE_NODE.search(name):
            return UNCOUNTABLE
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in visited:
                visited.add(earlier)
                pending.append(earlier)
    return found
