"""How many indices PyTorch's own samplers give. We can't call `len()`: it would run the dataset's `__len__`."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from torch.utils import data as torch_data

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.hooks.probe import Probe

_ASKING = torch_data.SequentialSampler, torch_data.RandomSampler  # these ask the dataset for its length
_KNOWING = torch_data.WeightedRandomSampler, torch_data.DistributedSampler  # these have stored their own
STOCK_SAMPLERS = *_ASKING, *_KNOWING, torch_data.SubsetRandomSampler
_CONTAINERS = ("builtins", "numpy", "torch")  # modules whose types have a length with no side effect


class SamplerProbe(Probe):
    """Records the length that a sampler gets from its dataset when it starts to iterate."""

    name = "watching samplers"

    def __init__(self) -> None:
        super().__init__()
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        in_order, shuffled = _ASKING
        self.replace(in_order, "__iter__", wrapping.followed_by(in_order.__iter__, self._note))
        getter = vars(shuffled)["num_samples"].fget
        self.replace(shuffled, "num_samples", property(wrapping.followed_by(getter, self._note)))

    def length(self, sampler: Any) -> int | None:
        kind = type(sampler)
        if kind in _ASKING:
            return self._lengths.get(sampler)
        if kind in _KNOWING:
            return len(sampler)
        return plain_length(sampler.indices) if kind is torch_data.SubsetRandomSampler else None

    @dynamo.hidden
    def _note(self, sampler: Any, result: Any) -> None:
        if type(sampler) in _ASKING:
            self._lengths[sampler] = result if type(result) is int else operator.length_hint(result)


@dynamo.hidden
def plain_length(indices: Any) -> int | None:
    """A batch sampler may yield anything that its dataset understands."""
    try:
        return len(indices) if type(indices).__module__ in _CONTAINERS else None
    except TypeError:
        return None
