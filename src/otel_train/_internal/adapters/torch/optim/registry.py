"""The script's optimizers, which parameters they update, and the backward pass that is running for them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from otel_train._internal.adapters.torch.optim.hand_updates import HandUpdates
from otel_train._internal.core import facts
from otel_train._internal.core.pending import Value
from otel_train._internal.host.loops.site import LoopSite

_MAX_UPDATES_IN_STEP = 4


class OptimizerInfo:
    """What we know about one optimizer. It does not keep the optimizer alive."""

    def __init__(self, reference: weakref.ref[torch.optim.Optimizer]) -> None:
        self.reference = reference
        self.described: facts.Optimizer | None = None
        self.update_began = self.updated_at = 0.0
        self.created = 0.0  # when, if we saw its constructor
        self.places: list[torch.device] = []  # its accelerators
        self.rates: list[Value | None] = [None]
        self.hyperparameters: dict[str, facts.Attribute] = {}
        self.groups = 0  # that the hyperparameters were read from
        self.first_parameter = self.first_of_later_part = 0  # ids: a step may call it once for each part of a model
        self.restored_steps: list[Value | None] = []
        self.repeats_closure = isinstance(reference(), torch.optim.LBFGS)
        self.has_gradients = True
        self.updates_to_look = 1  # until its gradients are looked for again
        self.updates = self.next_weighing = 0
        self.is_due = True  # for a look at its coming update
        self.next_visit = 0  # the update after which to tell `LearningProbe`
        self.had_state = False  # from earlier training, at its first update of this run
        self.loaded_at: LoopSite | None = None
        self.loaded_rate: float | None = None  # where its state was loaded from an earlier run
        self.run = 0  # the last run in which it made an update
        self.made_at: LoopSite | None = None
        self.first_updated_at: LoopSite | None = None
        self.host: OptimizerInfo | None = None  # of the training that this one may only be a probe of
        self.updates_aside = 0  # that it may still make as such
        self.is_making_state = False  # in an update that is no step
        self.idle_updates = 0  # of that kind, which its state has counted


class BackwardPass:
    """Whoever runs the pass writes this. The other hooks read it, to tell a recomputation from a model call."""

    __slots__ = ("began", "is_repeat", "look_further", "running")

    def __init__(self) -> None:
        self.running = False
        self.began = 0.0
        self.is_repeat = False  # an optimizer is evaluating its closure again
        self.look_further: Callable[[], None] | None = None  # for after an update that followed no pass that was seen

    def is_on_this_thread(self) -> bool:
        return self.running and torch._C._current_graph_task_id() != -1


class Optimizers:
    def __init__(self) -> None:
        self.known: dict[int, OptimizerInfo] = {}  # by id
        self.generation = 0  # grows when other parameters may be trained, so that models are inspected again
        self.by_hand = HandUpdates(self.changed)
        self._in_engines: set[int] = set()

    @property
    def updates_in_step(self) -> int:
        """An upper bound: each live optimizer may update once in a step."""
        return min(len(self.known), _MAX_UPDATES_IN_STEP) or 1

    def changed(self) -> None:
        self.generation += 1

    def add_engine(self, parameters: Iterable[Any]) -> None:
        """DeepSpeed's optimizer updates flat copies of these."""
        self._in_engines |= set(map(id, parameters))
        self.changed()

    def of_run(self, number: int | None) -> list[OptimizerInfo]:
        return [known for known in list(self.known.values()) if known.run == number]

    def register(self, optimizer: torch.optim.Optimizer) -> OptimizerInfo:
        key = id(optimizer)
        known = self.known[key] = OptimizerInfo(weakref.ref(optimizer, lambda _: self.known.pop(key, None)))
        return known

    def optimized_ids(self, among: Iterable[OptimizerInfo] | None = None) -> set[int]:
        entries = [each for each in list(self.known.values()) if each.host is None] if among is None else among
        return {id(parameter) for known in entries for parameter in parameters_of(known.reference())}

    def optimized_among(self, parameters: Sequence[Any]) -> set[int]:
        """The ids of those that are updated, whether directly or through an optimizer's own copy of them."""
        if found := self.optimized_ids().intersection(map(id, parameters)):
            return found
        trainable = [each for each in parameters if each.requires_grad]
        held = [list(parameters_of(known.reference())) for known in list(self.known.values())]
        # A master copy, as in mixed precision by hand, has the model's size in another type.
        copied = any(
            own[0].dtype != trainable[0].dtype and _size(own) == _size(trainable) for own in held if own and trainable
        )
        in_engine = not self._in_engines.isdisjoint(map(id, trainable))
        return set(map(id, trainable)) if copied or in_engine or (self.by_hand.active and not held) else set()


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def is_an_engines(weight: Any) -> bool:
    """By the attributes that DeepSpeed and Megatron give one."""
    return not {"main_grad", "tensor_model_parallel", "ds_id"}.isdisjoint(vars(weight))


def _size(parameters: list[Any]) -> int:
    return sum(each.numel() for each in parameters if not torch.nn.parameter.is_lazy(each))
