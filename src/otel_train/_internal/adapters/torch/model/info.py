"""What is cached about a model, and about each combination of input shapes that it is called with."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from otel_train._internal.adapters.torch import devices
from otel_train._internal.adapters.torch.fixed_work import layers_to_time
from otel_train._internal.adapters.torch.flops.cache import Entry, FlopCache
from otel_train._internal.adapters.torch.flops.watch import OperatorWatch
from otel_train._internal.adapters.torch.model import tokens
from otel_train._internal.adapters.torch.model.freezing import Freezing
from otel_train._internal.adapters.torch.model.modes import is_all_in_eval_mode
from otel_train._internal.adapters.torch.model.parameters import as_sharded, batch_share, layers_of, sizes
from otel_train._internal.adapters.torch.model.tokens import PaddingId
from otel_train._internal.core.facts import Call
from otel_train._internal.core.pending import value_of

MAX_SHAPES = 1024
model_numbers = itertools.count(1)
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_COPY_NAME = re.compile(r"(^|_)(ema|swa|avg|average[ds]?|target|teacher|momentum|shadow|ref|reference|old)(_|$)|_[km]$")


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The script's own module, inside what `torch.compile`, data parallelism and DeepSpeed put around it."""
    while (name := "module" if isinstance(model, _WRAPPERS) or _is_engine(model) else "_orig_mod") in model._modules:
        model = getattr(model, name)
    return model


def _is_engine(model: torch.nn.Module) -> bool:
    return type(model).__name__ == "DeepSpeedEngine"


def described_call(
    number: int,
    grad: bool,
    train_mode: bool,
    parameters: Sequence[Any],
    optimized: Callable[[Sequence[Any]], set[int]],
    layers: Iterable[Any] = (),
) -> Call:
    call = Call(number, grad, train_mode)
    call.optimized = bool(optimized(parameters))
    call.devices = devices.describe(each.device for each in parameters)
    call.parameters = sizes(parameters, layers)
    if parameters:
        place, dtype = parameters[0].device, parameters[0].dtype
        if place.type in ("cpu", "cuda", "xpu") and torch.is_autocast_enabled(place.type):
            dtype = torch.get_autocast_dtype(place.type)
        call.compute_type = devices.compute_type(dtype, place)
    return call


class Shape(Entry):
    """One combination of input shapes and modes."""

    def __init__(self, call: Call, key: list[Any], names: list[str]) -> None:
        mode = tuple(len(part) if type(part) is torch.Size else part for part in key)
        super().__init__(call, mode, tuple(size for part in key if type(part) is torch.Size for size in part))
        self.key = key
        self.names = names
        self.token_inputs: list[tokens.TokenInput] = []
        self.nodes: int | None = None  # that a call adds to the autograd graph


class ModelInfo:
    """Keeps no layer or parameter alive, so the model can be freed, copied and pickled as without us."""

    reference: weakref.ref[torch.nn.Module]

    def __init__(self, model: torch.nn.Module, number: int | None, generation: int, flop_cache: FlopCache) -> None:
        self.number = number or next(model_numbers)
        self.flop_cache = flop_cache
        self._described: dict[Any, Call] = {}  # by mode, since going through a large model's parameters is slow
        self.generation = generation
        self.shapes: dict[Any, Shape] = {}
        self.latest: Shape | None = None
        self.latest_nodes: int | None = None  # of that shape
        self.latest_inputs: Sequence[weakref.ref[torch.Tensor]] = ()
        self.called_layers: set[int] = set()  # by the counted calls with gradients
        self._forward_shares: dict[Any, float] = {}  # of a call's FLOPs, by mode
        self._owed = 0.0  # the forward FLOPs of a call whose backward pass is yet to be counted
        self.embedded: dict[tuple[str, ...], dict[int, int | None]] = {}  # by the inputs' names
        layers = layers_of(unwrapped(model))
        # The dictionaries, not their contents, since sharding and lazy layers replace parameters.
        self.parameter_tables = [layer._parameters for layer in layers if layer._parameters]
        self._layers = [weakref.ref(layer, self._layer_gone) for layer in layers if layer._parameters]
        self.is_eager: bool | None = None  # no counted call has run compiled code
        self.freezing = Freezing([layer for layer in layers if layer._parameters])
        self.batch_first = _batch_first(layers)
        embeddings = [layer for layer in layers if isinstance(layer, torch.nn.Embedding)]
        self._searched = False  # for copies
        self._copies: list[Copy] = []  # each is one unless a watched call runs it
        self._left_out: set[int] = set()  # the parameters of copies
        self._pad = functools.cache(PaddingId)
        self._has_embedding = bool(embeddings)
        vocabularies = {layer.num_embeddings for layer in embeddings}
        self._predicts_tokens = any(vars(layer).get("out_features") in vocabularies for layer in layers)
        self._padding_id = embeddings[0].padding_idx if embeddings else None

    @functools.cached_property
    def timed_layers(self) -> list[weakref.ref[torch.nn.Module]]:
        model = self.reference()
        return [weakref.ref(layer) for layer in layers_to_time([] if model is None else layers_of(model))]

    def has_layer(self, layer: torch.nn.Module) -> bool:
        return any(each() is layer for each in self._layers)

    def could_be_tokens(self, name: str, tensor: torch.Tensor) -> bool:
        """One flat row of ids may as well be a batch of users or items, unless the model scores its own vocabulary."""
        return tokens.could_be_tokens(name, tensor) and (
            tensor.dim() == 2 or self._predicts_tokens or name == "input_ids"
        )

    def _layer_gone(self, _: object) -> None:
        self.generation, self.parameter_tables = -1, []
        self.freezing.forget_layers()

    def choose_shape(self, key: list[Any]) -> Shape | None:
        shape = self.latest = self.shapes.get(tuple(key))
        self.latest_nodes = None if shape is None else shape.nodes
        return shape

    def after_other_nodes(self, nodes: int, recount: Callable[[], None]) -> Call | None:
        """The latest call's graph was not of the size expected. Gives what to report in place of its shape's call."""
        if (shape := self.latest) is None:
            return None
        if (state := self.freezing.read()) == shape.key[-1]:
            if shape.nodes is not None:  # the model has taken another path
                self.freezing.be_careful()
                recount()
            shape.nodes = self.latest_nodes = nodes
            return None
        if (real := self.choose_shape([*shape.key[:-1], state])) is not None and real.settled:
            return real.call
        # A freeze changes only the backward pass. The next call is counted, and makes up for this one's.
        self._owed = (value_of(shape.call.flops) or 0.0) * self._forward_shares.get(shape.mode, 0.0)
        return dataclasses.replace(shape.call, flops=self._owed or None)

    def parameters(self) -> list[torch.nn.Parameter]:
        found = {id(each): each for table in self.parameter_tables for each in table.values() if each is not None}
        return list(found.values())

    def new_shape(
        self,
        model: torch.nn.Module,
        key: list[Any],
        names: list[str],
        tensors: list[torch.Tensor],
        optimized: Callable[[Sequence[Any]], set[int]],
    ) -> Shape:
        if len(self.shapes) >= MAX_SHAPES:
            del self.shapes[next(iter(self.shapes))]
        shape = self.shapes[tuple(key)] = Shape(Call(self.number, False, False), key, names)
        like = self._described.get(shape.mode) or self._describe(model, shape.mode, optimized)
        shape.call = dataclasses.replace(like)
        embedded = self.embedded.get(tuple(shape.names))
        if embedded is None:
            embedded = self._first_input_as_tokens(shape.names, tensors)
        fitting = {at: padding for at, padding in embedded.items() if self.could_be_tokens(names[at], tensors[at])}
        self._set_token_inputs(shape, tensors, fitting)
        return shape

    def learn(self, model: torch.nn.Module, shape: Shape, watch: OperatorWatch, tensors: list[torch.Tensor]) -> Call:
        """Store the FLOPs and token inputs that a watched call showed. Gives that call's own description."""
        call, count = shape.call, watch.count
        count.closed, self.is_eager = True, self.is_eager is not False and not watch.met_compiled_code
        if call.parameters is None:
            call.parameters = sizes(self.parameters(), layers_of(model))
        for each in call, self._described.get(shape.mode, call):
            each.compute_type = count.compute_type or each.compute_type
            each.forward_flops = count.forward.total()
        self.flop_cache.add(shape, count)
        self.called_layers.update(watch.layers if call.grad else ())
        embedded = watch.tokens.embedded if watch.tokens else {}
        if not embedded and watch.met_compiled_code:
            embedded = self._first_input_as_tokens(shape.names, tensors)
        self.embedded[tuple(shape.names)] = embedded
        self._set_token_inputs(shape, tensors, embedded)
        if call.grad and call.parameters and not watch.met_compiled_code:
            for copy in self._copies:
                if copy.layers.isdisjoint(watch.layers):
                    self._left_out |= copy.parameters
            self._copies = []
            for each in call, self._described.get(shape.mode, call):
                self._leave_out_copies(each)
        if watch.met_compiled_code or count.recomputed:
            self.freezing.distrust_nodes()
        flops = count.value if count.poll() else count
        if call.grad and count.value and (forward := count.forward.total()):
            self._forward_shares[shape.mode] = forward / count.value
            flops, self._owed = count.value + self._owed * (count.value / forward - 1), 0.0
        return dataclasses.replace(
            call, flops=flops, why_no_flops=count.unknown, graph_operations=watch.expected_ranges()
        )

    def _set_token_inputs(self, shape: Shape, tensors: list[torch.Tensor], embedded: dict[int, int | None]) -> None:
        shape.token_inputs = found = tokens.token_inputs(shape.names, tensors, embedded, self._pad, self.batch_first)
        sizes = tensors[found[0].position].shape if found else ()
        shape.call.length = sizes[self.batch_first is not False] if len(sizes) == 2 else None

    def _describe(self, model: torch.nn.Module, mode: Any, optimized: Callable[[Sequence[Any]], set[int]]) -> Call:
        layers = layers_of(model)
        parameters = as_sharded(self.parameters(), layers)
        call = described_call(self.number, torch.is_grad_enabled(), model.training, parameters, optimized, layers)
        call.share = batch_share(parameters, layers)
        call.heeds_mode = (model.training or is_all_in_eval_mode(model)) if call.grad and call.optimized else None
        if call.grad and call.optimized and call.parameters is not None:
            if not self._searched:
                self._searched, self._copies = True, frozen_copies(layers, optimized(self.parameters()))
                self._left_out = {key for copy in self._copies if copy.named_so for key in copy.parameters}
            self._leave_out_copies(call)
        if call.parameters is not None and len(self._described) < MAX_SHAPES:
            self._described[mode] = call
        return call

    def _leave_out_copies(self, call: Call) -> None:
        if call.parameters and not self._left_out.isdisjoint(call.parameters):
            call.parameters = {key: each for key, each in call.parameters.items() if key not in self._left_out}

    def _first_input_as_tokens(self, names: list[str], tensors: list[torch.Tensor]) -> dict[int, int | None]:
        """For a model whose operators we can't watch."""
        at = names.index("input_ids") if "input_ids" in names else 0
        if self._has_embedding and tensors and self.could_be_tokens(names[at], tensors[at]):
            return {at: self._padding_id}
        return {}


def _batch_first(layers: list[torch.nn.Module]) -> bool | None:
    """Whether the input has its batch first. None if only a later layer has `batch_first=False`."""
    for layer in layers:
        if vars(layer).get("batch_first") is False:
            return False
        if layer._parameters and not isinstance(layer, torch.nn.Embedding):
            break
    return None if any(vars(layer).get("batch_first") is False for layer in layers) else True


class Copy(NamedTuple):
    """A part that is not trained, and has the structure of one that is."""

    parameters: frozenset[int]
    layers: frozenset[int]
    named_so: bool  # otherwise it may be a frozen layer like any other


def frozen_copies(layers: list[torch.nn.Module], optimized: set[int]) -> list[Copy]:
    """`layers` has each before those inside it."""
    structure: dict[int, int] = {}
    trained: set[int] = set()
    for layer in reversed(layers):
        own = [each for each in layer._parameters.values() if each is not None]
        inner = [id(each) for each in layer._modules.values() if structure.get(id(each))]
        if any(each.requires_grad and id(each) in optimized for each in own) or not trained.isdisjoint(inner):
            trained.add(id(layer))
        if len(inner) == 1 and not own:  # a wrapper, such as `AveragedModel`
            structure[id(layer)] = structure[inner[0]]
        elif own or inner:
            structure[id(layer)] = hash((type(layer), *map(_shape, own), *map(structure.get, inner)))
    originals = {structure[key] for key in trained}
    in_use = {id(each) for layer in layers if id(layer) in trained for each in layer._parameters.values()}
    return [
        _copy(name, part, in_use)
        for layer in layers
        for name, part in (layer._modules.items() if id(layer) in trained else ())
        if part is not None and id(part) not in trained and structure.get(id(part)) in originals
        if not name.isdigit() and name != "original_module"  # one of a stack; and what PEFT counts itself
    ]


def is_named_as_a_copy(name: str) -> bool:
    return bool(_COPY_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _copy(name: str, part: torch.nn.Module, in_use: set[int]) -> Copy:
    layers = layers_of(part)
    parameters = frozenset(id(each) for layer in layers for each in layer._parameters.values()) - in_use
    named_so = is_named_as_a_copy(name) or is_named_as_a_copy(type(part).__name__)
    return Copy(parameters, frozenset(map(id, layers)), named_so)


def _shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
