"""The state that the PyTorch probes share. It is made and dropped with them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from otel_train._internal.adapters.torch.distributed.replicas import Replicas
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.model.module_calls import ModuleCall
from otel_train._internal.adapters.torch.model.tokens import Unlabelled
from otel_train._internal.adapters.torch.optim.hand_updates import HandUpdates
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.core import facts
from otel_train._internal.core.pending import Value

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
        self.run = 0  # the last run in which it made an update


class Training:
    def __init__(self) -> None:
        self.optimizers: dict[int, OptimizerInfo] = {}
        self.trained_models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.supervisor = Supervisor()
        self.timer = PhaseTimer()
        self.replicas = Replicas(self.timer)
        self.generation = 0  # grows with each new optimizer: the model may have changed, so it is inspected again
        self.module_call: ModuleCall | None = None
        self.sees_compiled_graphs = False
        self.in_engines: set[int] = set()  # the parameters of DeepSpeed's latest engines, which update flat copies
        self.hand = HandUpdates(self._inspect_again)
        self.unlabelled: Unlabelled | None = None  # of the latest model call, until its backward pass
        self.in_pipeline = False  # a schedule is running its micro-batches
        self.has_traced = False  # with `torch.jit.trace`
        self.backward_began = 0.0
        self.repeating = False  # an optimizer is evaluating its closure again
        self.in_backward = False
        self.updated_in_backward: OptimizerInfo | None = None
        self.scaling = False  # a gradient scaler is in use
        self.loss_scale: Value | None = None
        self.loss_before_scaling: Value | None = None  # kept only where the scaled loss may overflow
        self.scaled_losses = 0  # that have not reached `backward` yet
        self.scale_unknown = False  # the loss may be scaled, and we can't tell by how much

    @property
    def updates_in_step(self) -> int:
        """An upper bound: each live optimizer may update once in a step."""
        return min(len(self.optimizers), _MAX_UPDATES_IN_STEP) or 1

    def _inspect_again(self) -> None:
        self.generation += 1

    def register(self, optimizer: torch.optim.Optimizer) -> OptimizerInfo:
        key = id(optimizer)
        known = self.optimizers[key] = OptimizerInfo(weakref.ref(optimizer, lambda _: self.optimizers.pop(key, None)))
        return known

    def optimized_ids(self, among: Iterable[OptimizerInfo] | None = None) -> set[int]:
        entries = list(self.optimizers.values()) if among is None else among
        return {id(parameter) for known in entries for parameter in parameters_of(known.reference())}

    def optimized_among(self, parameters: Sequence[Any]) -> set[int]:
        """The ids of those that are updated, whether directly or through an optimizer's own copy of them."""
        if found := self.optimized_ids().intersection(map(id, parameters)):
            return found
        trainable = [each for each in parameters if each.requires_grad]
        held = [list(parameters_of(known.reference())) for known in list(self.optimizers.values())]
        # A master copy, as in mixed precision by hand, has the model's size in another type.
        copied = any(
            own[0].dtype != trainable[0].dtype and _size(own) == _size(trainable) for own in held if own and trainable
        )
        in_engine = not self.in_engines.isdisjoint(map(id, trainable))
        return set(map(id, trainable)) if copied or in_engine or (self.hand.active and not held) else set()


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def _size(parameters: list[Any]) -> int:
    return sum(each.numel() for each in parameters if not torch.nn.parameter.is_lazy(each))
