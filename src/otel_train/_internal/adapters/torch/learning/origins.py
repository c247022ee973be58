"""Tells whether a bad loss comes from the batch, an activation, a gradient or a weight. It waits for the device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.learning.graphs import Graph, Place, is_bad
from otel_train._internal.adapters.torch.learning.names import Weight
from otel_train._internal.adapters.torch.learning.norms import local_part
from otel_train._internal.core.learning.notes import Origin
from otel_train._internal.readers import tensors


class OriginSearch:
    def __init__(self) -> None:
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self._bad_gradients: set[int] = set()  # of the latest update, by their weights
        self._operator: Place | None = None  # that first made one

    def before_clipping(self, weights: Iterable[Any]) -> None:
        """The norm is not finite, and clipping is about to spread that to every gradient."""
        self._bad_gradients = {id(each) for each in weights if each.grad is not None and _is_bad_here(each.grad)}

    def watch_backward(self, roots: list[torch.Tensor], names: dict[int, Weight]) -> None:
        graph = Graph(roots, functools.partial(_module_of, names))
        for node in graph.nodes:
            node.register_hook(functools.partial(self._node_ran, graph.place_of(node)))

    @dynamo.private
    def _node_ran(self, place: Place, made: Sequence[Any], given: Sequence[Any]) -> None:
        with tensors.unseen_by_modes():
            if self._operator is None and any(map(is_bad, made)) and not any(map(is_bad, given)):
                self._operator = place

    def search(
        self, roots: list[torch.Tensor], names: dict[int, Weight], inputs: list[Any], optimizers: list[Any]
    ) -> Origin:
        graph = Graph(roots, functools.partial(_module_of, names))
        weights = {key: tensor for key, each in names.items() if (tensor := each.tensor()) is not None}
        if bad := {key: each for key, each in weights.items() if _is_bad_here(each)}:
            return self._of_weights(graph, bad, weights, names, optimizers)
        trail = graph.trail()
        if trail.reaches_start and (given := next(filter(is_bad, inputs), None)) is not None:
            return _with_rows(Origin("input"), given)
        found = _with_rows(Origin(None), trail.tensor)
        is_in_some_rows = found.rows is not None and len(found.rows) != found.all_rows
        if trail.operand == "target" or (trail.operand == "other" and is_in_some_rows):
            found.source = "input"
        elif trail.was_read and (inputs or not trail.reaches_start):
            found.module, found.operation, found.is_after_module = trail.place
            # Another rank's shard of a weight can't be seen from here.
            is_whole = all(
                (part := local_part(each)) and part[1] * names[key].flat_shards == 1 for key, each in weights.items()
            )
            found.source = "activation" if is_whole or found.is_after_module else None
        return found

    def _of_weights(
        self, graph: Graph, bad: dict[int, Any], every: dict[int, Any], names: dict[int, Weight], optimizers: list[Any]
    ) -> Origin:
        if self._operator is not None:
            return Origin("gradient", *self._operator)
        states = [state for each in optimizers for weight, state in each.state.items() if id(weight) in bad]
        moments = [each for state in states if isinstance(state, dict) for each in state.values() if _is_a_moment(each)]
        # With no moments to ask, a gradient shows by spoiling all that comes before some layer at once.
        by_gradient = any(map(_is_bad_here, moments)) if moments else bool(optimizers) and len(bad) > 1
        if not (by_gradient or self._bad_gradients):
            modules = {names[key].module for key in bad}
            return Origin("weight", names[next(iter(bad))].module if len(modules) == 1 else None)
        spoilt = self._bad_gradients or bad.keys()
        is_everywhere = all(key in spoilt for key, each in every.items() if each.requires_grad)
        return Origin("gradient", None if is_everywhere else graph.last_to_use(spoilt))


def _module_of(names: dict[int, Weight], tensor: Any) -> str | None:
    return names[id(tensor)].module if id(tensor) in names else None


def _is_a_moment(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _is_bad_here(tensor: Any) -> bool:
    return (part := local_part(tensor)) is not None and is_bad(part[0])


def _with_rows(origin: Origin, tensor: torch.Tensor | None) -> Origin:
    """Only where the first dimension can be told to be the batch's."""
    if tensor is None or not tensor.dim() or tensor.stride(0) < max(tensor.stride()):
        return origin
    if tensor.dim() < 3 or tensor.shape[0] != tensor.shape[1] or tensor.shape[0] == 1:
        values = tensor.detach()
        spoilt = ~values.isfinite() if origin.source == "input" else values.isnan() | values.isposinf()
        origin.rows, origin.all_rows = spoilt.reshape(len(values), -1).any(1).nonzero()[:, 0].tolist(), len(values)
    return origin
