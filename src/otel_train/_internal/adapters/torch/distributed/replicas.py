"""Data-parallel replicas: DDP's wait at the end of a backward pass, and a look at whether their weights agree."""

from __future__ import annotations

import contextlib
import sys
import weakref
from time import perf_counter
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.distributed.wait_kinds import group_in_words
from otel_train._internal.adapters.torch.model.parameters import layers_of
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.core import facts
from otel_train._internal.host.collectives import issued_in
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import ThreadState
from otel_train._internal.util import stored
from otel_train._internal.util.diagnostics import fault

_TENSORS, _ELEMENTS = 4, 256  # that are looked at
_LOOKS_APART = 4  # updates at first; later a quarter of those so far


class Replicas:
    def __init__(self, timer: PhaseTimer) -> None:
        self.active = False  # the backward hook must call `before_backward`
        self.transfers = 0  # sends and receives, which not every backend counts
        self._timer = timer
        self._wrappers: list[weakref.ref[Any]] = []
        self._sampler: weakref.ref[Any] | None = None
        self._next_look = _LOOKS_APART
        self._waits_in = facts.WaitedIn("all_reduce")

    def add_wrapper(self, wrapper: Any) -> None:
        self._wrappers = [*(each for each in self._wrappers if each() is not None), weakref.ref(wrapper)]
        groups = {group_in_words(stored.attributes(each()).get("process_group")) for each in self._wrappers}
        self.active, self._waits_in = True, facts.WaitedIn("all_reduce", groups.pop() if len(groups) == 1 else None)

    def add_sampler(self, sampler: Any) -> None:
        """Ranks that divide their data mean to train one model, even if they forget to wrap it."""
        if stored.attributes(sampler).get("num_replicas", 1) > 1:
            self._sampler, self.active = weakref.ref(sampler), True

    def group_of(self, model: torch.nn.Module) -> int | None:
        """The lowest of the ranks that this model is wrapped to share a batch with, each taking a part."""
        distributed: Any = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        wrappers = [model, *model._modules.values(), *(each() for each in reversed(self._wrappers))]
        for kind, held in ((type(each), stored.attributes(each)) for each in wrappers if each is not None):
            names = {base.__name__ for base in kind.__mro__}
            if names & {"DistributedDataParallel", "FullyShardedDataParallel"} and held.get("process_group"):
                return min(distributed.get_process_group_ranks(held["process_group"]), default=0)
            if "DeepSpeedEngine" in names:
                return 0 if held.get("mpu") is None else None
            if "FSDPModule" in names:  # the ranks' roles tell the rest
                weights: list[Any] = [each for layer in layers_of(model) for each in layer._parameters.values()]
                return next(
                    (int(each.device_mesh.mesh.min()) for each in weights if hasattr(each, "device_mesh")), None
                )
        return None

    @dynamo.private
    def before_backward(self, thread: ThreadState, roots: Any, nested: bool = False) -> AllReduceWait | None:
        try:
            if thread.steps >= self._next_look and not nested:
                self._next_look = thread.steps + max(_LOOKS_APART, thread.steps // 4)
                self._look(thread)
            root = roots[0] if type(roots) in (list, tuple) and roots else roots
            if not self._wrappers or not issubclass(type(root), torch.Tensor) or (node := root.grad_fn) is None:
                return None
            if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
                thread.emit.untimed_peer_wait()  # it would compile our hook
                return None
            if root.is_cpu:
                return AllReduceWait(thread, node, self._waits_in)
            return (
                AllReduceWait(thread, node, self._waits_in, self._timer) if self._timer.timing and not nested else None
            )
        except Exception as error:
            self.active = False
            thread.emit.untimed_peer_wait()
            fault("watching DDP", error)
            return None

    def _look(self, thread: ThreadState) -> None:
        """Before a backward pass the weights are whole, even where an optimizer updates them in shards."""
        distributed: Any = torch.distributed
        if not distributed.is_initialized() or tensors.capturing():
            return
        wrapper = next(filter(None, (stored.attributes(each()) for each in reversed(self._wrappers))), None)
        weights: list[torch.Tensor] = []
        if wrapper is not None:
            if wrapper.get("_comm_hooks"):  # such as local SGD's, which lets the replicas drift
                return
            group = wrapper["process_group"]
            weights = [each for each in wrapper.get("_module_parameters", ()) if each.requires_grad]
            weights = list(filter(tensors.is_plain, weights))
        elif self._sampler and self._sampler() is not None and distributed.get_pg_count() == 1:
            group = distributed.group.WORLD
        else:
            return
        with contextlib.suppress(RuntimeError, ValueError, KeyError), tensors.unseen_by_modes():  # another backend
            chosen = weights[:: max(1, len(weights) // _TENSORS)][-_TENSORS:]
            sums = [tensors.read(each.detach().reshape(-1)[:_ELEMENTS].abs().float().sum()) for each in chosen]
            collectives = issued_in(group) + self.transfers
            if group.size() > 1:
                thread.emit.replica(
                    facts.Replica(thread.steps, distributed.get_global_rank(group, 0), collectives, sums)
                )


class AllReduceWait:
    """Autograd runs its callbacks in order once all gradients are computed. DDP's waits, and ours is ahead of it."""

    def __init__(self, thread: ThreadState, root: Any, where: facts.WaitedIn, timer: PhaseTimer | None = None) -> None:
        self._thread, self._where, self._timer = thread, where, timer
        self._began: float | None = None
        self._hook = root.register_prehook(self._queue)

    @dynamo.hidden
    def _queue(self, _: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._begin)

    @dynamo.hidden
    def _begin(self) -> None:
        if self._timer is not None:
            self._timer.mark_on_device(facts.PEER_WAIT)
        else:
            self._began = perf_counter()
            self._thread.waiting = self._began, "all_reduce"

    @dynamo.hidden
    def end(self) -> None:
        self._hook.remove()
        if self._began is not None:
            self._thread.emit.peer_wait(self._began, perf_counter(), "backward", self._where)
            self._thread.waiting = None
