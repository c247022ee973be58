"""Emits JAX's gradients and updates as the same facts as PyTorch's backward passes and updates."""

from __future__ import annotations

import dataclasses
import weakref
from time import perf_counter
from typing import Any

import jax

from otel_train._internal.adapters.jax.signatures import Signature
from otel_train._internal.core import facts
from otel_train._internal.core.pending import Value
from otel_train._internal.hooks.fit import current
from otel_train._internal.readers import read
from otel_train._internal.runtime import local, runs

UNSEEN = (
    "they run inside a scan, a pmap or code compiled ahead of time. "
    "Put @otel_train.traced_step(count=<steps in a call>) on the function that Python calls"
)
_NO_UPDATE = "gradients were taken, but optax.apply_updates was never called. Put @otel_train.traced_step on the step"


class Updater:
    """Each function that updates weights counts as one optimizer, so that a GAN's two make one step."""

    def __init__(self) -> None:
        self.optimizer = facts.Optimizer("jax", perf_counter(), loss_source="returned")


class Training:
    """What is known of the script's training. `JitProbe` owns it."""

    def __init__(self) -> None:
        self.has_optax_optimizer = False  # gradients are then only a part of a step
        self._updaters: weakref.WeakSet[Updater] = weakref.WeakSet()
        self._matrices: frozenset[tuple[int, ...]] = frozenset()  # of the weights that are being trained

    def called(self, signature: Signature, updater: Updater, result: Any, start: float) -> Value | None:
        """Emit the facts of one call of a jitted function. Gives its loss."""
        program, call, thread = signature.program, signature.call, local.thread
        if not (program.gradients or program.update):
            if call.flops and not self._matrices.isdisjoint(signature.matrices):
                thread.emit.forward(start, perf_counter(), call, None, False)
                _time_on_device(result)
                if thread.must_check_in:
                    runs.check_in(thread)
            return None
        in_fit = current.fit is not None and current.fit.in_step
        looped = program.update_in_loop or (
            not program.update and program.gradients_only_in_loop and not self.has_optax_optimizer
        )
        updates = not looped and not in_fit and (program.update or not self.has_optax_optimizer)
        if thread.must_check_in:
            runs.check_in(thread, training=updates)
        if not updates and not in_fit:
            runs.from_hooks.unseen_steps = UNSEEN if looped else _NO_UPDATE
        leaves = jax.tree_util.tree_leaves(result)
        loss = None
        if program.gradients:
            self._matrices = signature.matrices
            if looped or in_fit:  # neither its first dimension nor its mean loss is one step's
                call = dataclasses.replace(call, rows=None)
            elif signature.loss is not None:
                loss = read(leaves[signature.loss])
            thread.emit.forward(start, start, call, None, False)
            thread.emit.backward(start, start, loss, None, False)
        if not in_fit:
            self._wait_for(signature, leaves, loss is not None)
        if updates:
            self.updated(updater)
        return loss

    def updated(self, updater: Updater) -> None:
        thread = local.thread
        if thread.must_check_in:
            runs.check_in(thread, training=True)
        self._updaters.add(updater)
        now = perf_counter()
        thread.emit.update(now, now, updater.optimizer, len(self._updaters), [])
        thread.steps += 1

    def _wait_for(self, signature: Signature, leaves: list[Any], has_loss: bool) -> None:
        if has_loss and signature.loss is not None:
            awaited = leaves[signature.loss]
        elif signature.smallest is not None and leaves[signature.smallest].is_fully_addressable:
            # A copy, since the next call may donate it.
            awaited = jax.device_put(leaves[signature.smallest], may_alias=False)
        else:
            return
        if (times := runs.current.device_steps.jax_clock.end_step(awaited)) is not None:
            local.thread.emit.device_times(times)


def _time_on_device(result: Any) -> None:
    """Or the script's wait for an evaluation's result would count as a part of the next step."""
    array = next((each for each in jax.tree_util.tree_leaves(result) if isinstance(each, jax.Array)), None)
    if array is not None and (times := runs.current.device_steps.jax_clock.end_call(array)) is not None:
        local.thread.emit.call_lasts(times)
