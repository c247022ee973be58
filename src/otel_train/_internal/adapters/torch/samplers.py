"""How many indices PyTorch's own samplers give. `len()` would call the dataset's `__len__`, which is the script's."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from torch.utils import data as torch_data

from otel_train._internal.adapters.torch import dynamo, errors
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe

_ASKING = torch_data.SequentialSampler, torch_data.RandomSampler
_KNOWING = torch_data.WeightedRandomSampler, torch_data.DistributedSampler
STOCK_SAMPLERS = *_ASKING, *_KNOWING, torch_data.SubsetRandomSampler
_CONTAINERS = ("builtins", "numpy", "torch")  # modules whose types have a length with no side effect


class SamplerProbe(Probe):
    """Notes the length that a sampler has found for itself, in giving its first index."""

    name = "watching samplers"

    def __init__(self) -> None:
        super().__init__()
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        in_order, shuffled = _ASKING
        self.replace(in_order, "__iter__", self._noting(in_order, in_order.__iter__))
        self.replace(shuffled, "num_samples", property(self._noting(shuffled, vars(shuffled)["num_samples"].fget)))

    def length(self, sampler: Any) -> int | None:
        kind = type(sampler)
        if kind in _ASKING:
            return self._lengths.get(sampler)
        if kind in _KNOWING:
            return len(sampler)
        return plain_length(sampler.indices) if kind is torch_data.SubsetRandomSampler else None

    def _noting(self, kind: type, original: Any) -> Any:
        @dynamo.transparent
        @stands_for(original)
        def wrapper(sampler: Any) -> Any:
            try:
                result = original(sampler)
            except BaseException as error:
                errors.passing(error)
                raise
            if type(sampler) is kind and not dynamo.is_tracing():
                self._note(sampler, result)
            return result

        return wrapper

    @dynamo.hidden
    def _note(self, sampler: Any, result: Any) -> None:
        self._lengths[sampler] = result if type(result) is int else operator.length_hint(result)


@dynamo.hidden
def plain_length(indices: Any) -> int | None:
    """A batch sampler may yield anything that its dataset understands."""
    try:
        return len(indices) if type(indices).__module__ in _CONTAINERS else None
    except TypeError:
        return None
