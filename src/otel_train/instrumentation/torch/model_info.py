"""What we learn about a model once, and about each way in which it is called."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from otel_train.core.facts import Call
from otel_train.instrumentation.torch import devices, inputs
from otel_train.instrumentation.torch.flops import OperatorWatch
from otel_train.instrumentation.torch.inputs import TokenInput

_numbers = itertools.count(1)
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The script's own module, inside what `torch.compile` and data parallelism put around it."""
    while (name := "module" if isinstance(model, _WRAPPERS) else "_orig_mod") in model._modules:
        model = getattr(model, name)
    return model


class Shape:
    """One combination of input shapes and modes."""

    def __init__(self, call: Call, names: list[str]) -> None:
        self.call = call
        self.names = names
        self.token_inputs: list[TokenInput] = []
        self.key: list[Any] = []
        self.counts = 0


class ModelInfo:
    """Keeps no layer or parameter alive, so the model can be freed, copied and pickled as without us."""

    reference: weakref.ref[torch.nn.Module]

    def __init__(self, model: torch.nn.Module, number: int | None, generation: int) -> None:
        self.number = number or next(_numbers)
        self.generation = generation
        self.shapes: dict[Any, Shape] = {}
        self.latest: Shape | None = None
        self.embedded: dict[tuple[str, ...], dict[int, int | None]] = {}  # by the inputs' names
        layers = list(unwrapped(model).modules())
        # The dictionaries, not their contents, since sharding and lazy layers replace parameters.
        self.parameter_tables = [layer._parameters for layer in layers if layer._parameters]
        self._layers = [weakref.ref(layer, self._layer_gone) for layer in layers if layer._parameters]
        self.batch_first = _batch_first(layers)
        embeddings = [layer for layer in layers if isinstance(layer, torch.nn.Embedding)]
        self._has_embedding = bool(embeddings)
        self._padding_id = embeddings[0].padding_idx if embeddings else None

    def _layer_gone(self, _: object) -> None:
        self.generation, self.parameter_tables = -1, []

    def parameters(self) -> list[torch.nn.Parameter]:
        found = {id(each): each for table in self.parameter_tables for each in table.values() if each is not None}
        return list(found.values())

    def new_shape(
        self,
        model: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        optimized_ids: set[int],
    ) -> Shape:
        parameters = self.parameters()
        call = Call(self.number, torch.is_grad_enabled(), model.training)
        call.optimized = not optimized_ids.isdisjoint(map(id, parameters))
        call.rows = inputs.rows(tensors, args, self.batch_first)
        call.devices = devices.describe(each.device for each in parameters)
        call.parameters = _sizes(parameters)
        if parameters:
            place, dtype = parameters[0].device, parameters[0].dtype
            if place.type in ("cpu", "cuda", "xpu") and torch.is_autocast_enabled(place.type):
                dtype = torch.get_autocast_dtype(place.type)
            call.compute_type = devices.compute_type(dtype, place)
        shape = Shape(call, inputs.input_names(unwrapped(model), args, kwargs))
        embedded = self.embedded.get(tuple(shape.names))
        if embedded is None:
            embedded = self._first_input_as_tokens(shape.names, tensors)
        fitting = {at: padding for at, padding in embedded.items() if tensors[at].dim() == 2}
        shape.token_inputs = inputs.token_inputs(shape.names, tensors, fitting)
        return shape

    def learn(self, shape: Shape, watch: OperatorWatch, tensors: list[torch.Tensor]) -> None:
        """Take in what a watched call showed."""
        call, flops = shape.call, float(sum(watch.flops.values()))
        shape.counts += 1
        if watch.unknown is None and shape.counts > 1 and flops != call.flops:
            watch.unknown = "the model's work differs between inputs of one shape"
        call.flops, call.why_no_flops = (flops, None) if watch.unknown is None else (None, watch.unknown)
        call.graph_operations = watch.graph_operations
        if watch.flops:
            call.compute_type = watch.flops.most_common(1)[0][0]
        if call.parameters is None:
            call.parameters = _sizes(self.parameters())
        self.embedded[tuple(shape.names)] = watch.embedded
        shape.token_inputs = inputs.token_inputs(shape.names, tensors, watch.embedded)

    def _first_input_as_tokens(self, names: list[str], tensors: list[torch.Tensor]) -> dict[int, int | None]:
        """For a model whose operators we can't watch."""
        at = names.index("input_ids") if "input_ids" in names else 0
        if self._has_embedding and tensors and inputs.could_be_tokens(names[at], tensors[at]):
            return {at: self._padding_id}
        return {}


def _sizes(parameters: list[torch.nn.Parameter]) -> dict[int, int] | None:
    """None while a lazy layer is not built, or where FSDP has left this rank only a flattened share."""
    for each in parameters:
        if torch.nn.parameter.is_lazy(each) or hasattr(each, "_is_flat_param") or hasattr(each, "_fsdp_flattened"):
            return None
    return {id(each): each.numel() for each in parameters}


def _batch_first(layers: list[torch.nn.Module]) -> bool | None:
    """Whether the input has its batch first. None where a layer that may not be the first to see it says no."""
    for layer in layers:
        if getattr(layer, "batch_first", True) is False:
            return False
        if layer._parameters and not isinstance(layer, torch.nn.Embedding):
            break
    return None if any(getattr(layer, "batch_first", True) is False for layer in layers) else True
