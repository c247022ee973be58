"""Finds the steps of a loop with no optimizer: its weights change between one backward pass and the next.

A few weights near the loss are watched. `p -= ...` under `no_grad` raises a tensor's version. A change through `.data`
does not, so on a CPU some of the values are compared too. On an accelerator that would need a sync.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.core import facts
from otel_train._internal.readers.tensors import is_plain, unseen_by_modes
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.util.diagnostics import fault

NO_STEPS = (
    "gradients were taken, but no update of the weights was seen. "
    "Put @otel_train.traced_step on the function that makes one step"
)
_WATCHED = 3
_MAX_NODES = 512
_SAMPLED_VALUES = 64
_NEGLIGIBLE_GRADIENT = 1e-3  # of the weights


class _Weight:
    def __init__(self, tensor: torch.Tensor, by_value: bool) -> None:
        self._tensor, self._by_value = tensor, by_value and tensor.is_cpu and tensor.is_contiguous()
        self._version, self._address, self._values = tensor._version, tensor.data_ptr(), self._sample()

    def has_new_version(self) -> bool:
        tensor = self._tensor
        return _is_stored(tensor) and (tensor._version != self._version or tensor.data_ptr() != self._address)

    def has_new_values(self) -> bool:
        return _is_stored(self._tensor) and self._sample() != self._values

    def has_converged(self) -> bool:
        """Whether an update by its gradient could be too small to change it."""
        weight, gradient = self._tensor.detach(), self._tensor.grad
        if not self._by_value or (gradient is not None and not is_plain(gradient)):
            return False
        return gradient is None or bool(gradient.abs().max() <= _NEGLIGIBLE_GRADIENT * weight.abs().max())

    def _sample(self) -> list[int]:
        """As bytes, so that NaN equals itself."""
        if not self._by_value:
            return []
        flat = self._tensor.detach().reshape(-1)
        return flat[:: len(flat) // _SAMPLED_VALUES + 1].clone().view(torch.uint8).tolist()


class HandUpdates:
    def __init__(self, activated: Callable[[], None]) -> None:
        self.weights: list[_Weight] = []  # from a backward pass until they change. Hooks then call `look` first
        self.active = False  # they have changed twice
        self.saw_model = False
        self._activated = activated
        self._optimizer = facts.Optimizer("torch", by_hand=True)
        self._on = self._by_value = self._every_pass = True
        self._thread: ThreadState | None = None
        self._steps = 0  # the thread's, at the backward pass
        self._backward_ended = 0.0
        self._converged = False
        self._first_update_after: int | None = None  # how many runs

    @dynamo.private
    def after_backward(self, thread: ThreadState, roots: Iterable[torch.Tensor], ended: float) -> None:
        if not self._on or (thread.steps != self._steps and thread is self._thread):
            self._steps, self.weights = thread.steps, []  # something else marks the steps
            return
        try:
            with unseen_by_modes():
                self._every_pass = self._every_pass and not (self.weights and self.active)
                self.weights = [_Weight(each, self._by_value) for each in _weights_under(roots, not self.saw_model)]
                self._converged = (
                    self.active and self._every_pass and all(each.has_converged() for each in self.weights)
                )
            self._thread, self._steps, self._backward_ended = thread, thread.steps, ended
            runs.from_hooks.before_end = self._look_at_the_end
        except Exception as error:
            self._fail(error)

    @dynamo.private
    def look(self, last_chance: bool = False) -> None:
        if (thread := local.thread) is self._thread and self._report(thread, last_chance):
            if runs.current.number is None and self._first_update_after != runs.started:
                self._first_update_after = runs.started
            elif thread.must_check_in or thread.wants_site or runs.current.number is None:
                runs.check_in(thread, training=True)
                if not self.active:
                    self.active = True
                    self._activated()

    def stop_looking(self) -> None:
        """An optimizer has been made, so a later change of these weights may be its work."""
        if self.weights:
            self.look(last_chance=True)
            self.weights = []

    def _look_at_the_end(self) -> None:
        if self._thread is not None and self.weights and runs.current.number is not None:
            self._report(self._thread, True)
        self._optimizer, self.weights = facts.Optimizer("torch", by_hand=True), []

    def _report(self, thread: ThreadState, last_chance: bool) -> bool:
        try:
            with unseen_by_modes():
                if thread.steps != self._steps:
                    self.weights = []
                    return False
                if any(each.has_new_version() for each in self.weights):
                    self._by_value = self._by_value and not self.active
                elif not (any(each.has_new_values() for each in self.weights) or (last_chance and self._converged)):
                    return False
        except Exception as error:
            self._fail(error)
            return False
        thread.emit.update(self._backward_ended, self._backward_ended, self._optimizer, 1, [])
        thread.steps = self._steps = thread.steps + 1
        self.weights = []
        return True

    def _fail(self, error: Exception) -> None:
        self._on, self.weights = False, []
        fault("watching updates by hand", error)


def _weights_under(roots: Iterable[torch.Tensor], plain_tensors: bool) -> list[torch.Tensor]:
    """The parameters nearest to the loss. With a model, any other leaf is an input, as in an adversarial attack."""
    pending: deque[Any] = deque(root.grad_fn for root in roots if root.grad_fn is not None)
    visited = set(pending)
    leaves: list[torch.Tensor] = []
    while pending and len(leaves) < _WATCHED and len(visited) < _MAX_NODES:
        node = pending.popleft()
        leaf = node.variable if type(node).__name__ == "AccumulateGrad" else None
        if (
            leaf is not None
            and is_plain(leaf)
            and _is_stored(leaf)
            and (plain_tensors or type(leaf) is torch.nn.Parameter)
        ):
            leaves.append(leaf)
        earlier = [each for each, _ in node.next_functions if each is not None and each not in visited]
        visited.update(earlier)
        pending.extend(earlier)
    return leaves


def _is_stored(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory of a gathered weight, and to read it then would crash."""
    return bool(tensor.numel() and tensor.untyped_storage().nbytes())
