"""Whether a loader means to shuffle, which indices it has drawn, and whether its workers repeat one another."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils import data as torch_data

from otel_train._internal.adapters.torch.learning.digests import can_digest, digest
from otel_train._internal.adapters.torch.model.inputs import named_tensors
from otel_train._internal.core.facts import Order
from otel_train._internal.host.loops.site import LoopSite
from otel_train._internal.readers import tensors
from otel_train._internal.util import stored

_KEPT_INDICES = 2**17
_KEPT_BATCHES = 64, 4096  # at least, and at most
_SHUFFLING = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler
_KEEP_THE_ORDER = "torch.", "transformers.", "trl."  # their collate functions do
_MAX_NESTING, _MAX_REMEMBERED = 5, 256
_LEAST_VALUES = 16


class Orders:
    def __init__(self) -> None:
        self._datasets: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id, each with its first loader's number
        self._compared: set[object] = set()
        self._locations: dict[object, str | None] = {}

    def of(self, loader: Any, number: int) -> Order | None:
        """For a pass that begins now. None where the batches may come in another order than their indices."""
        held, site = stored.attributes(loader), LoopSite()
        if not held.get("in_order", True):
            return None
        if len(self._locations) > _MAX_REMEMBERED:
            self._locations.clear()
        if (line := site.line()) not in self._locations:
            self._locations[line] = site.users_line()
        samplers = list(_samplers_in(loader))[1:]
        size = next((size for each in samplers if type(size := stored.attributes(each).get("batch_size")) is int), 256)
        dataset, location = self._number_of(held.get("dataset"), number), self._locations[line]
        order = Order(
            (dataset, location), location, min(max(_KEPT_INDICES // max(size, 1), _KEPT_BATCHES[0]), _KEPT_BATCHES[1])
        )
        order.is_shuffled = any(map(_shuffles, samplers))
        order.rows_follow_indices = _home_of(held.get("collate_fn")).startswith(_KEEP_THE_ORDER)
        order.reads_ahead = int(site.is_inside("accelerate."))
        if (workers := held.get("num_workers", 0)) > 1 and dataset not in self._compared:
            self._compared.update([dataset] * (len(self._compared) < _MAX_REMEMBERED))
            order.workers_to_compare = workers
        return order

    def _number_of(self, dataset: Any, number: int) -> int:
        """A script may make its loader afresh in each epoch."""
        key, datasets = id(dataset), self._datasets
        if key not in datasets and type(dataset).__weakrefoffset__:
            datasets[key] = weakref.ref(dataset, lambda _: datasets.pop(key, None)), number
        return datasets[key][1] if key in datasets else number


class FirstBatches:
    """Workers take turns. So if they repeat one another, each round of batches is one batch over and over."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._digests: list[object] = []

    def add(self, batch: Any) -> bool:
        """Whether it wants another."""
        workers, seen = self._order.workers_to_compare, self._digests
        with tensors.unseen_by_modes():
            parts = [each for _, each in named_tensors("", batch) if can_digest(each) and each.is_cpu]
            if sum(each.numel() for each in parts) < _LEAST_VALUES:
                return False
            seen.append(list(map(digest, parts)))
        if seen[-1] != seen[(len(seen) - 1) // workers * workers]:
            return False
        if len(seen) < 2 * workers:
            return True
        first, second = [*self._order.first_indices(), [], []][:2]
        is_meant = bool(first) and first == second  # a sampler may give a batch several times, as for RL's prompts
        self._order.repeating_workers = workers * (seen[0] != seen[-1] and not is_meant)
        return False


def copy_of(indices: Any) -> object:
    """None for a kind that may hold the data itself, or run the script's code."""
    if type(indices) in (list, tuple):
        return tuple(indices) if indices and type(indices[0]).__module__ in ("builtins", "numpy") else None
    return indices if type(indices) is int else None


def _samplers_in(sampler: Any) -> Iterator[Any]:
    for _ in range(_MAX_NESTING):
        if sampler is None:
            return
        yield sampler
        held = stored.attributes(sampler)
        sampler = next((held[name] for name in ("batch_sampler", "sampler") if held.get(name) is not None), None)


def _shuffles(sampler: Any) -> bool:
    return issubclass(type(sampler), _SHUFFLING) or stored.attributes(sampler).get("shuffle") is True


def _home_of(collate: Any) -> str:
    """The Trainer wraps its collator in one that removes columns."""
    collate = stored.attributes(collate).get("data_collator", collate)
    return str(collate.__module__ if type(collate) is type(_home_of) else type(collate).__module__)
