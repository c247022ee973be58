"""Backward passes: their time, and the loss that they start from."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeAlias

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.distributed.replicas import Replicas
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.flops.watch import abandon_backward_watches
from otel_train._internal.adapters.torch.learning.probe import LearningProbe
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.optim.first_passes import FirstPasses
from otel_train._internal.adapters.torch.optim.hand_updates import NO_STEPS
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, Optimizers
from otel_train._internal.adapters.torch.optim.scalers import ScalerProbe
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.compat.wrappers import skipped_by_warnings, stands_for
from otel_train._internal.core.pending import Value, add
from otel_train._internal.hooks.fit import current
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.job.process_group import is_loader_worker
from otel_train._internal.readers.tensors import dispatch_modes, function_mode_is_on
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features
from otel_train._internal.util.own_time import spent

_Seen: TypeAlias = tuple[Value | None, int | None]  # the loss, and the result of `Audit.check` on its graph
_Tensor = torch.Tensor


class BackwardProbe(Probe):
    name = "watching backward passes"

    def __init__(
        self,
        backward: BackwardPass,
        optimizers: Optimizers,
        updates: OptimizerProbe,
        scalers: ScalerProbe,
        models: ModelProbe,
        replicas: Replicas,
        supervisor: Supervisor,
        timer: PhaseTimer,
        learning: LearningProbe,
    ) -> None:
        super().__init__()
        self._learning = learning
        self._pass, self._optimizers, self._updates, self._scalers = backward, optimizers, updates, scalers
        self._first = FirstPasses(optimizers)
        self._run: object = None  # whose first passes those are
        self._models, self._replicas, self._supervisor, self._timer = models, replicas, supervisor, timer

    def install(self) -> None:
        backward = self._watching(torch.autograd.backward)  # `Tensor.backward` goes through this
        self.replace(torch.autograd, "backward", backward)
        self._notice_first_gradients()
        self._pass.look_further = self._watch_the_engine
        # TorchScript looks the function up by its id, so it must be told of the wrapper.
        builtins: Any = torch.jit._builtins
        builtins._builtin_ops.append((backward, "aten::backward"))
        if builtins._builtin_table is not None:
            builtins._register_builtin(backward, "aten::backward")

    def _watching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        is_tracing, this_pass, first = dynamo.is_tracing, self._pass, self._first
        optimizers, hand, updates, scalers = (
            self._optimizers.known,
            self._optimizers.by_hand,
            self._updates,
            self._scalers,
        )
        replicas, timer, audits, learning = self._replicas, self._timer, self._supervisor.audits, self._learning
        running_graph_task = torch._C._current_graph_task_id

        @dynamo.transparent
        @stands_for(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not self.on:
                return original(tensors, *args, **kwargs)
            # Activation checkpoints and tensor subclasses call it again from within, and DDP may then wait in there.
            if this_pass.running and running_graph_task() != -1:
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
            unusual = thread.inside or scalers.in_use or thread.unlabelled or audits or first.is_looking
            unusual = unusual or learning.wants_passes or function_mode_is_on() or dispatch_modes()
            if not unusual and type(tensors) is _Tensor and tensors.is_cpu:
                try:
                    if 0 < abs(loss := float(tensors.item())) <= learning.ceiling:
                        seen = loss, None
                except (RuntimeError, TypeError):
                    pass
            if seen is None and (seen := self._before(thread, tensors, args, kwargs)) is None:
                return original(tensors, *args, **kwargs)
            if timer.on:
                timer.mark("backward")
            wait = replicas.before_backward(thread, tensors) if replicas.active else None
            start = this_pass.began = perf_counter()
            spent.seconds += start - entered
            try:
                thread.inside, this_pass.running = "backward", True
                result = original(tensors, *args, **kwargs)
            except BaseException as error:
                abandon_backward_watches()
                wrapping.passing(error)
                raise
            finally:
                thread.inside = this_pass.running = False
                if wait:
                    wait.end()
            thread.emit.backward(start, perf_counter(), seen[0], seen[1], this_pass.is_repeat)
            if timer.on:
                timer.mark(timer.after_backward)
            if thread.must_check_in or updates.deferred or not optimizers:
                self._after(thread, tensors)
            if thread.runs.current.raising:
                wrapping.stop_if_nonfinite(seen[0])
            return result

        return backward

    def _watch_the_engine(self) -> None:
        """For a loop that calls autograd's engine itself. Any other is spared the extra call in each pass."""
        self._pass.look_further = None
        if not features.is_available(features.ENGINE_CALLS):
            return
        variable: Any = torch.autograd.Variable
        engine = variable._execution_engine
        watched = self._watching(engine.run_backward)

        @dynamo.transparent
        @skipped_by_warnings
        def run_backward(_: Any, *args: Any, **kwargs: Any) -> Any:
            is_training = not (dynamo.is_tracing() or local.thread.inside) and _trains(args, kwargs)
            return (watched if is_training else engine.run_backward)(*args, **kwargs)

        self.replace(variable, "_execution_engine", type("Engine", (type(engine),), {"run_backward": run_backward})())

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
    def _before(self, thread: ThreadState, tensors: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Seen | None:
        """None for a backward pass that is not training, such as one inside a dataset."""
        try:
            if thread.inside and not self._models.leave_call(thread):
                return None
            loss, roots = None, _roots(tensors)
            # A pipeline's earlier stage may have shrunk its output to one meaningless number, to save memory.
            if all(each.numel() == 1 for each in _roots(args[0] if args else kwargs.get("grad_tensors"))):
                for tensor in roots:
                    loss = add(loss, self._scalers.unscaled(tensor))
            if thread.unlabelled is not None and roots:
                thread.unlabelled = thread.unlabelled.correct_under(roots[0], thread.emit)
            if self._run is not thread.runs.current:
                self._run = thread.runs.current
                self._first.restart(thread)
            if self._first.is_looking:
                self._first.look(thread, roots)
            self._learning.before_backward(thread, roots, loss)
            return loss, self._supervisor.check(thread, roots)
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.hidden
    def _after(self, thread: ThreadState, tensors: Any) -> None:
        try:
            if self._updates.deferred is not None:
                self._updates.report_deferred()
                return
            if not self._optimizers.known and current.fit is None and not thread.ignored:
                self._optimizers.by_hand.after_backward(thread, _roots(tensors), perf_counter())
            _expect_steps()
            if thread.must_check_in:
                runs.check_in(thread)
        except Exception as error:
            self.fail(error)


@dynamo.transparent
def _trains(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Of a call of the engine, which `torch.autograd.grad` makes too."""
    return bool(args[6] if len(args) > 6 else kwargs.get("accumulate_grad"))


def _expect_steps() -> None:
    if runs.from_hooks.unseen_steps is None and not is_loader_worker():
        runs.from_hooks.unseen_steps = NO_STEPS


def _roots(tensors: Any) -> list[torch.Tensor]:
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [tensor for tensor in given if isinstance(tensor, _Tensor)]
