"""Reads a loss's autograd graph for the operator that made its first non-finite value.

Only some values are saved for the backward pass. Between the last that are finite and the first that is not, there may
be several operators. One is named only if it is shown to make such a value, or if no other could have.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from otel_train._internal.readers import tensors

_MAX_NODES = 200_000
_RAW = "_raw_saved_"
_CAN_READ = all(hasattr(getattr(torch._C._autograd, "SavedTensor", None), name) for name in ("data", "unpack_hook"))
_OWN_OUTPUT = "result", "result0", "output"
_OPERANDS = "self", "other", "input", "target", "mat1", "mat2", "weight", "tensor1", "tensor2", "vec"
_MOVES_VALUES = re.compile(
    r"t|view|unsafe_view|reshape_alias|transpose|permute|select|slice|(un)?squeeze|expand|clone|alias|split.*|unbind"
    r"|index|index_select|gather|embedding|repeat|flip|roll|as_strided|masked_fill|ddp_sink|neg|abs"
    r"|relu|tanh|sigmoid|max.*|min.*|clamp.*|register_post_backward_function|backward_hook_function"
)
_SAFE_FOR_SMALL_VALUES = re.compile(
    r"add|r?sub|mul|div|sum|mean|addmm|b?mm|mv|dot|linear|convolution|to_copy|cat|stack|where|gelu|silu|leaky_relu|elu"
    r"|native_(dropout|(layer|batch|group)_norm)|(adaptive_)?avg_pool.d"
)
_TAKES_UNSAVED = "add", "sub", "rsub", "cat", "stack", "where"
_OPAQUE = "compiled_function", "checkpoint_function"
_OF_ONE_VALUE = "log", "log2", "log10", "log1p", "acos", "asin", "atanh"


class Place(NamedTuple):
    module: str | None = None
    operation: str | None = None
    is_after_module: bool = False


class Trail(NamedTuple):
    """From the loss back to the first value that is not finite."""

    place: Place
    tensor: torch.Tensor | None  # that value, if it was saved
    operand: str | None  # where it came from outside the graph, its name in its operator
    reaches_start: bool  # no finite value lies between it and the model's input
    was_read: bool


def extremes(tensor: Any) -> tuple[float, float] | None:
    """It waits for the device."""
    if not (tensors.is_readable(tensor) and tensor.is_floating_point() and tensor.numel()) or tensor.element_size() < 2:
        return None
    low, high = torch.aminmax(tensor.detach())
    return float(low), float(high)


def is_bad(tensor: Any) -> bool:
    return not all(map(math.isfinite, extremes(tensor) or ()))


class Graph:
    def __init__(self, roots: list[torch.Tensor], module_of: Callable[[Any], str | None]) -> None:
        self._roots = {root.grad_fn: root for root in roots if root.grad_fn is not None}
        found: set[Any] = set(self._roots)
        pending = list(found)
        while pending and len(found) < _MAX_NODES:
            new = {each for each in _inputs(pending.pop()) if each not in found}
            found |= new
            pending += new
        self.nodes = [] if pending else sorted(filter(_is_operator, found), key=lambda node: node._sequence_nr())
        self._weights: dict[Any, list[Any]] = {node: [node.variable] for node in found if not _is_operator(node)}
        self._places: dict[Any, Place] = {}
        for node in self.nodes:
            self._place(node, module_of)

    def place_of(self, node: Any) -> Place:
        return self._places.get(node, Place())

    def last_to_use(self, weights: Collection[int]) -> str | None:
        """The module nearest to the loss, of those with these weights."""
        own = ((node, each) for node in reversed(self.nodes) for each in self._own_weights(node))
        return next((self.place_of(node).module for node, each in own if id(each) in weights), None)

    def trail(self) -> Trail:
        values = _Values(self.nodes, self._roots)
        spoilt = _earlier(self._roots, values.is_finite)
        first = next((node for node in self.nodes if node in spoilt and values.is_spoilt(node)), None)
        # Minus infinity is how a mask looks, so it is at fault only where nothing worse is.
        between = _earlier(self._roots if first is None else [first], values.is_finite)
        suspects = [node for node in self.nodes if node in between]
        reaches_start = not self.nodes or any(all(each in self._weights for each in _inputs(n)) for n in suspects)
        for node in suspects:
            for name, operand in values.outside(node).items():
                if is_bad(operand):
                    return Trail(Place(), operand, name, reaches_start, True)
        tensor = next(iter(values.outputs.get(first, ())), None)
        judged = {node: values.makes_one(node) for node in suspects}
        culprits = [node for node in suspects if judged[node]][:1] or [n for n in suspects if judged[n] is None]
        # What is added unseen is mostly a constant, as in `sqrt(x + eps)`.
        culprits = [node for node in culprits if not _has_unsaved_operand(node)] or culprits
        places = {self.place_of(node) for node in culprits}
        modules = {each._replace(operation=None) for each in places}
        place = places.pop() if len(culprits) == 1 else modules.pop() if len(modules) == 1 else Place()
        is_added = len(culprits) == 1 and _has_unsaved_operand(culprits[0])
        was_read = _CAN_READ and bool(self.nodes)
        return Trail(place if was_read else Place(), tensor, "other" if is_added else None, reaches_start, was_read)

    def _own_weights(self, node: Any) -> list[Any]:
        return [] if node in self._weights else [w for each in _inputs(node) for w in self._weights.get(each, ())]

    def _place(self, node: Any, module_of: Callable[[Any], str | None]) -> None:
        name, inputs = _operation(node), _inputs(node)
        if name in ("t", "to_copy", "view", "transpose", "expand") and inputs and inputs[0] in self._weights:
            self._weights[node] = self._weights[inputs[0]]  # still the weight, in another form
        modules = {module_of(weight) for each in inputs for weight in self._weights.get(each, ())} - {None}
        if name in _OPAQUE:
            self._places[node] = Place(modules.pop() if len(modules) == 1 else None)
        elif modules:
            self._places[node] = Place(modules.pop() if len(modules) == 1 else None, name)
        else:
            earlier = [each for each in inputs if each not in self._weights]
            latest = max(earlier, key=lambda each: each._sequence_nr(), default=None)
            self._places[node] = Place(self.place_of(latest).module, name, True)


class _Values:
    """Those that the graph has saved. One behind a hook is left alone: to unpack it would run the script's code."""

    def __init__(self, nodes: list[Any], roots: dict[Any, torch.Tensor]) -> None:
        self.outputs: dict[Any, list[torch.Tensor]] = {node: [root] for node, root in roots.items()}
        self._saved: dict[Any, dict[str, torch.Tensor]] = {node: {} for node in nodes}
        self._hidden: set[Any] = set()
        self._extremes: dict[Any, list[tuple[float, float]]] = {}
        for node in nodes if _CAN_READ else ():
            for name, raw in _saved_in(node):
                if raw.unpack_hook is not None:
                    self._hidden.add(node)
                elif tensors.is_readable(tensor := raw.data):
                    self._saved[node][name] = tensor
                    if (maker := node if name in _OWN_OUTPUT else tensor.grad_fn) is not None:
                        self.outputs.setdefault(maker, []).append(tensor)

    def _of(self, node: Any) -> list[tuple[float, float]]:
        if node not in self._extremes:
            self._extremes[node] = list(filter(None, map(extremes, self.outputs.get(node, ()))))
        return self._extremes[node]

    def is_finite(self, node: Any) -> bool:
        return bool(self._of(node)) and all(math.isfinite(low) and math.isfinite(high) for low, high in self._of(node))

    def is_spoilt(self, node: Any) -> bool:
        return any(not high < math.inf for _, high in self._of(node))

    def outside(self, node: Any) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self._saved[node].items() if name in _OPERANDS and not each.requires_grad}

    def makes_one(self, node: Any) -> bool | None:
        """From inputs that are all finite. None if it might."""
        name, saved = _operation(node), self._saved[node]
        given = saved["self"].detach() if "self" in saved else None
        if node in self._hidden or name in _OPAQUE:
            return None
        if given is not None and name in _OF_ONE_VALUE:
            return is_bad(getattr(torch, name)(given))
        if given is not None and name == "pow" and hasattr(node, "_saved_exponent") and "exponent" not in saved:
            return is_bad(given.pow(node._saved_exponent))
        if name == "div" and "other" in saved and not saved["other"].detach().all():
            return True
        if name == "exp" and "result" in saved:
            return not saved["result"].isnan().any() and is_bad(saved["result"])
        if name == "mean" and getattr(node, "_saved_self_sym_numel", None) == 0:
            return True
        if _MOVES_VALUES.fullmatch(name):
            return False
        is_safe = _SAFE_FOR_SMALL_VALUES.fullmatch(name) and not _has_unsaved_operand(node)
        return False if is_safe and not self._has_large_inputs(node) else None

    def _has_large_inputs(self, node: Any) -> bool:
        near = [*self._saved[node].values(), *(each for n in _inputs(node) for each in self.outputs.get(n, ()))]
        sizes = ((max(map(abs, found)), each) for each in near if (found := extremes(each)))
        return any(size > math.sqrt(torch.finfo(each.dtype).max) / 4 for size, each in sizes)


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _is_operator(node: Any) -> bool:
    return type(node).__name__ != "AccumulateGrad"


def _has_unsaved_operand(node: Any) -> bool:
    return _operation(node) in _TAKES_UNSAVED and len(_inputs(node)) < len(node.next_functions)


def _earlier(starts: Collection[Any], is_finite: Callable[[Any], bool]) -> set[Any]:
    """These, and all that lead up to them with no finite value in between."""
    found, pending = set(starts), list(starts)
    while pending:
        new = {each for each in _inputs(pending.pop()) if each not in found and not is_finite(each)}
        found |= new
        pending += new
    return found


def _operation(node: Any) -> str:
    return _snake_case(type(node).__name__ if type(node).__name__ != "CppFunction" else node.name().split("::")[-1])


@functools.lru_cache(maxsize=512)
def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", re.sub(r"Backward\d*$", "", name))
    return words.lower().strip("_")[:80]


def _saved_in(node: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(node)
    for attribute in _raw_names(kind):
        try:
            raw = getattr(node, attribute)
        except RuntimeError:  # an earlier backward pass has freed it
            continue
        for at, each in enumerate(raw) if isinstance(raw, tuple) else [(None, raw)]:
            yield attribute.removeprefix(_RAW) + ("" if at is None else f".{at}"), each


@functools.lru_cache(maxsize=512)
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_RAW)]
