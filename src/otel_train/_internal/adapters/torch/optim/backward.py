"""Backward passes: their time, and the loss that they start from."""

from __future__ import annotations

from time import perf_counter
from typing import Any, TypeAlias

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.flops.watch import abandon_backward_watches
from otel_train._internal.adapters.torch.model.calls import leave_model_call
from otel_train._internal.adapters.torch.optim.hand_updates import NO_STEPS
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.pending import UNKNOWN, Value, add, divide
from otel_train._internal.hooks.fit import current
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.job.process_group import is_loader_worker
from otel_train._internal.readers.tensors import dispatch_modes, function_mode_is_on, read
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.util.own_time import spent

_Seen: TypeAlias = tuple[Value | None, int | None]  # the loss, and the result of `Audit.check` on its graph
_Tensor = torch.Tensor


class BackwardProbe(Probe):
    name = "watching backward passes"

    def __init__(self, training: Training, optimizers: OptimizerProbe) -> None:
        super().__init__()
        self._training = training
        self._optimizers = optimizers

    def install(self) -> None:
        # `Tensor.backward` goes through this.
        original, training, is_tracing = torch.autograd.backward, self._training, dynamo.is_tracing
        hand, replicas = training.hand, training.replicas
        timer, audits, running_graph_task = training.timer, training.supervisor.audits, torch._C._current_graph_task_id

        @dynamo.transparent
        @stands_for(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not self.on:
                return original(tensors, *args, **kwargs)
            # Activation checkpoints and tensor subclasses call it again from within, and DDP may then wait in there.
            if training.in_backward and running_graph_task() != -1:
                wait = replicas.before_backward(local.thread, tensors, nested=True) if replicas.active else None
                try:
                    return original(tensors, *args, **kwargs)
                finally:
                    if wait:
                        wait.end()
            entered, thread = perf_counter(), local.thread
            seen: _Seen | None = None
            if hand.weights and not thread.inside:
                hand.look(last_chance=True)
            # The usual case on a CPU, inline: each further call costs microseconds on cold caches.
            unusual = thread.inside or training.scaling or training.unlabelled or audits
            unusual = unusual or function_mode_is_on() or dispatch_modes()
            if not unusual and type(tensors) is _Tensor and tensors.is_cpu:
                try:  # noqa: SIM105
                    seen = float(tensors.item()), None
                except (RuntimeError, TypeError):
                    pass
            if seen is None and (seen := self._before(thread, tensors)) is None:
                return original(tensors, *args, **kwargs)
            if timer.on:
                timer.mark("backward")
            wait = replicas.before_backward(thread, tensors) if replicas.active else None
            start = training.backward_began = perf_counter()
            spent.seconds += start - entered
            try:
                thread.inside, training.in_backward = "backward", True
                result = original(tensors, *args, **kwargs)
            except BaseException as error:
                abandon_backward_watches()
                wrapping.passing(error)
                raise
            finally:
                thread.inside = training.in_backward = False
                if wait:
                    wait.end()
            thread.emit.backward(start, perf_counter(), seen[0], seen[1], training.repeating)
            if timer.on:
                timer.mark("other")
            if thread.must_check_in or training.updated_in_backward or not training.optimizers:
                self._after(thread, tensors)
            if runs.raising:
                wrapping.stop_if_nonfinite(seen[0])
            return result

        self.replace(torch.autograd, "backward", backward)
        self._notice_first_gradients()
        # TorchScript looks the function up by its id, so it must be told of the wrapper.
        builtins: Any = torch.jit._builtins
        builtins._builtin_ops.append((backward, "aten::backward"))
        if builtins._builtin_table is not None:
            builtins._register_builtin(backward, "aten::backward")

    def _notice_first_gradients(self) -> None:
        """For a loop that uses `torch.autograd.grad`, which stays unwrapped since Dynamo knows it by identity."""
        if (original := getattr(torch.autograd, "_engine_run_backward", None)) is None:
            return

        @dynamo.transparent
        @stands_for(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if not (dynamo.is_tracing() or dispatch_modes()):  # a compiler takes gradients too
                if not local.thread.inside:
                    _expect_steps()
                put_back()
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise

        def put_back() -> None:
            if torch.autograd._engine_run_backward is run_backward:  # type: ignore[attr-defined]
                torch.autograd._engine_run_backward = original  # type: ignore[attr-defined]

        torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined]
        self._undo.append(put_back)

    @dynamo.private
    def _before(self, thread: ThreadState, tensors: Any) -> _Seen | None:
        """None for a backward pass that is not training, such as one inside a dataset."""
        try:
            if thread.inside and not leave_model_call(thread, self._training.module_call):
                return None
            training = self._training
            loss, roots = None, _roots(tensors)
            for tensor in roots:
                loss = add(loss, self._unscaled(tensor) if training.scaled_losses else read(tensor))
            unlabelled, training.unlabelled = training.unlabelled, None
            if unlabelled is not None and roots and (tokens := unlabelled.tokens_under(roots[0])) is not None:
                thread.emit.tokens(tokens)
            found = training.supervisor.check(thread, roots) if training.supervisor.audits else None
            return UNKNOWN if training.scale_unknown else loss, found
        except Exception as error:
            self.fail(error)
            return None

    def _unscaled(self, tensor: torch.Tensor) -> Value | None:
        training = self._training
        training.scaled_losses -= 1
        if training.loss_before_scaling is not None:
            return training.loss_before_scaling
        scaled = read(tensor)
        return None if scaled is None else divide(scaled, training.loss_scale or UNKNOWN)

    @dynamo.hidden
    def _after(self, thread: ThreadState, tensors: Any) -> None:
        try:
            training = self._training
            known, training.updated_in_backward = training.updated_in_backward, None
            if known is not None and (optimizer := known.reference()) is not None:
                now = perf_counter()
                self._optimizers.report(optimizer, now, now)
                return
            if not training.optimizers and current.fit is None and not thread.ignored:
                training.hand.after_backward(thread, _roots(tensors), perf_counter())
            _expect_steps()
            if thread.must_check_in:
                runs.check_in(thread)
        except Exception as error:
            self.fail(error)


def _expect_steps() -> None:
    if runs.unseen_steps is None and not is_loader_worker():
        runs.unseen_steps = NO_STEPS


def _roots(tensors: Any) -> list[torch.Tensor]:
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [tensor for tensor in given if isinstance(tensor, _Tensor)]
