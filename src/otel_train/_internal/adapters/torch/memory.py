"""What the trained models and their optimizers hold, with shared storage counted once. It reads only sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.model.parameters import layers_of
from otel_train._internal.adapters.torch.optim.registry import Optimizers, is_an_engines, parameters_of
from otel_train._internal.core.facts import MemoryParts
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import runs

_MAX_SHAPES, _MAX_NESTING = 4, 3


class _Storages:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._seen: set[object] = set()

    def bytes_of(self, held: Iterable[Any]) -> int | None:
        """Of those that were not counted before. None if one is of a kind whose storage is hidden."""
        total, is_known = 0, True
        for tensor in (part for each in held if each is not None for part in _parts(each)):
            if not tensors.is_plain(tensor):
                is_known = False
            elif (place := tensor.device).type == self._kind:
                storage = tensor.untyped_storage()
                if (key := (place, storage.data_ptr())) not in self._seen:
                    self._seen.add(key)
                    total += storage.nbytes()
        return total if is_known else None


class MemoryProbe(Probe):
    name = "weighing the model"

    def __init__(self, models: ModelProbe, optimizers: Optimizers) -> None:
        super().__init__()
        self._models, self._optimizers = models, optimizers

    def install(self) -> None:
        runs.from_hooks.memory_parts = self._weigh
        self._undo.append(lambda: setattr(runs.from_hooks, "memory_parts", lambda: None))

    @dynamo.private
    def _weigh(self) -> MemoryParts | None:
        try:
            return _memory_parts(self._models, self._optimizers) if self.on else None
        except MemoryError:  # it is asked just when an allocation has failed
            return None
        except Exception as error:
            self.fail(error)
            return None


def _memory_parts(models: ModelProbe, known: Optimizers) -> MemoryParts | None:
    """On the kind of device that the weights are on. An engine such as DeepSpeed keeps them in buffers of its own."""
    optimizers = [each for info in list(known.known.values()) if (each := info.reference()) is not None]
    layers = [layer for model in models.trained_models() for layer in layers_of(model)]
    updated = [each for optimizer in optimizers for each in parameters_of(optimizer)]
    weights = [each for layer in layers for each in layer._parameters.values() if each is not None] or updated
    if not weights or any(map(is_an_engines, weights)):
        return None
    with tensors.unseen_by_modes():
        kind = next((each.device.type for each in weights if not each.is_cpu), "cpu")
        if kind not in tensors.READABLE_DEVICES:
            return None
        storages, buffers = _Storages(kind), [each for layer in layers for each in layer._buffers.values()]
        own = [each for each in updated if issubclass(type(each), torch.nn.Parameter)]
        in_weights = storages.bytes_of([*weights, *buffers, *own])
        gradients = storages.bytes_of(each.grad for each in (*weights, *updated) if each.is_leaf)
        states = (each for optimizer in optimizers for each in _tensors_in(vars(optimizer).get("state")))
        state = storages.bytes_of([*updated, *states])  # with any master copy of the weights
        shapes = [tuple(each.shape) for each in models.latest_inputs() if not each.is_nested][:_MAX_SHAPES]
    return MemoryParts(in_weights, gradients, state, kind == "cpu", shapes)


def _parts(tensor: Any) -> list[Any]:
    if hasattr(type(tensor), "placements"):
        return [tensor._local_tensor]
    return [tensor._indices(), tensor._values()] if type(tensor) is torch.Tensor and tensor.is_sparse else [tensor]


def _tensors_in(state: Any, depth: int = _MAX_NESTING) -> Iterator[Any]:
    if issubclass(type(state), torch.Tensor):
        yield state
    elif depth and (issubclass(type(state), dict) or type(state) in (list, tuple)):
        for each in list(dict.values(state)) if issubclass(type(state), dict) else state:
            yield from _tensors_in(each, depth - 1)
