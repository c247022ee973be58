"""Outermost calls of a model: their time, samples, tokens and FLOPs.

`Module.__call__` is wrapped, because global hooks slow every layer and don't see keyword arguments, and hooks
on the model would be saved and copied with it. `module_calls.py` keeps the wrapper out of the layers' calls.
"""

from __future__ import annotations

import sys
import weakref
from time import perf_counter, thread_time
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.flops.cache import FlopCache
from otel_train._internal.adapters.torch.flops.interceptions import watches
from otel_train._internal.adapters.torch.flops.operators import next_node
from otel_train._internal.adapters.torch.flops.watch import UNWATCHABLE_RELEASE, OperatorWatch, call_layer, can_watch
from otel_train._internal.adapters.torch.model import inputs
from otel_train._internal.adapters.torch.model.info import ModelInfo, Shape, unwrapped
from otel_train._internal.adapters.torch.model.module_calls import ModuleCall
from otel_train._internal.adapters.torch.model.token_paths import TokenPaths
from otel_train._internal.adapters.torch.model.tokens import Unlabelled, could_be_tokens, count_tokens
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.compat.wrappers import skipped_by_warnings
from otel_train._internal.core import facts
from otel_train._internal.core.pending import Value
from otel_train._internal.hooks.fit import current
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.stacks import frames_up_to
from otel_train._internal.readers import tensors as tensor_readings
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features
from otel_train._internal.util.own_time import spent

_Tensor = torch.Tensor
_in_flight = tensor_readings.in_flight
_grad_enabled = torch.is_grad_enabled


class _Examined:
    """A call whose FLOPs are being counted. With no `watch`, one whose autograd nodes an audit must accept."""

    def __init__(self, info: ModelInfo, shape: Shape, tensors: list[torch.Tensor], watch: OperatorWatch | None) -> None:
        self.info, self.shape, self.tensors, self.watch = info, shape, tensors, watch
        self.first_node = next_node()


class ModelProbe(Probe):
    name = "watching models"

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training
        self._models: dict[int, ModelInfo] = {}

    def install(self) -> None:
        self._jit_tracing, self._follows_tokens = torch._C._get_tracing_state, features.is_available(features.TOKENS)
        original, training = torch.nn.Module.__call__, self._training

        @dynamo.transparent
        @skipped_by_warnings
        def observed(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if (
                runs.training_thread.inside
                or (thread := local.thread).inside
                or (seen := self._before(thread, model, args, kwargs)) is None
            ):
                return call_layer(original, model, args, kwargs) if watches else original(model, *args, **kwargs)
            call, tokens, examined, is_eager = seen
            watch = examined and examined.watch
            # Dynamo's guards and the profiler both know the function by its code.
            steps_aside = (
                is_eager
                and thread is runs.training_thread
                and not (watch or watches or torch._C._autograd._profiler_enabled())
            )
            start = perf_counter()
            try:
                thread.inside = marker = watch or call
                if steps_aside:
                    function.__code__ = stock_code
                elif watch:
                    watch.start()
                result = original(model, *args, **kwargs)
                end = perf_counter() if thread.inside is marker else None
            except BaseException as error:
                wrapping.passing(error)  # while the thread is still in its phase
                raise
            finally:
                if steps_aside:
                    function.__code__ = own_code
                thread.inside = False
                if watch:
                    watch.stop()
            if end is not None:
                if examined:
                    call, tokens = self._learn(thread, model, examined)
                thread.emit.forward(start, end, call, tokens, training.repeating)
            return result

        ours = training.module_call = ModuleCall(original, observed)
        function, own_code, stock_code = ours.function, ours.own_code, ours.stock_code
        self.replace(torch.nn.Module, "__call__", function)

    @dynamo.private
    def _before(
        self, thread: ThreadState, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[facts.Call, Value | None, _Examined | None, bool] | None:
        """None if this is not a model call, but a loss, a transform, tracing or recomputation in a backward pass."""
        if not self.on:
            return None
        try:
            entered, training = perf_counter(), self._training
            if training.hand.weights:
                training.hand.look()
            info = self._models.get(id(model))
            if info is None or info.generation != training.generation:
                info = self._inspect(model)
            if info is None or not info.parameter_tables:
                return None
            if (self._jit_tracing() or training.has_traced) and self._is_for_a_trace():
                return None
            if training.in_backward and torch._C._current_graph_task_id() != -1:
                return None
            if len(args) == 1 and not kwargs and type(only := args[0]) is _Tensor and not only.is_nested:
                tensors, key = [only], [only.shape, only.requires_grad, _grad_enabled(), model.training]
            else:
                tensors, key = inputs.flat_inputs(args, kwargs)
                key += _grad_enabled(), model.training
            supervisor = training.supervisor
            key.append(info.trainable())
            shape = info.latest
            if shape is None or key != shape.key:
                shape = info.latest = info.shapes.get(tuple(key))
            if _in_flight and thread is runs.training_thread:
                tensor_readings.collect()
            if thread.must_check_in:
                self._check_in(thread)
            if shape is None or not shape.settled or supervisor.checking or supervisor.audits:
                if _transformed():
                    return None
                shape = shape or self._new_shape(info, model, key, args, kwargs, tensors)
                examined = self._examine(thread, info, shape, tensors)
            else:
                examined = None
            spent.seconds += perf_counter() - entered
            if training.timer.on:
                training.timer.mark("forward")
            if examined:
                return shape.call, None, examined, False
            return shape.call, self._tokens(shape, tensors) if shape.token_inputs else None, None, bool(info.is_eager)
        except Exception as error:
            self.fail(error)
            return None

    def _is_for_a_trace(self) -> bool:
        """`torch.jit.trace` also calls the model with no gradients, to check what it has traced."""
        if self._jit_tracing():
            self._training.has_traced = True
            return True
        frames = () if _grad_enabled() else frames_up_to(sys._getframe())
        return any(frame.f_globals.get("__name__") == "torch.jit._trace" for frame in frames)

    def _tokens(self, shape: Shape, tensors: list[torch.Tensor]) -> Value | None:
        if not shape.call.grad:
            return None
        if self._training.optimizers:
            self._training.unlabelled = Unlabelled.of(shape.token_inputs, tensors)
        return count_tokens(shape.token_inputs, tensors)

    def _inspect(self, model: torch.nn.Module) -> ModelInfo | None:
        # A module whose constructor has not run, or one with no parameters.
        if "_modules" not in vars(model) or not (model._modules or model._parameters):
            return None
        if "compile_subgraph_reason" in vars(model):  # a graph of Dynamo's, as some backends run it
            return None
        inner, key = unwrapped(model), id(model)
        if key in self._models:
            same: ModelInfo | None = self._models[key]
        else:
            same = None if inner is model else self._inspect(inner)
        info = ModelInfo(
            model, same.number if same else None, self._training.generation, FlopCache(self._training.supervisor)
        )
        info.reference = weakref.ref(model, lambda _: self._models.pop(key, None))
        self._models[key], self._training.hand.saw_model = info, True
        return info

    def _check_in(self, thread: ThreadState) -> None:
        if runs.active_run is None:
            self._training.supervisor.restart_checks()
        runs.check_in(thread)

    def _new_shape(
        self,
        info: ModelInfo,
        model: torch.nn.Module,
        key: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
    ) -> Shape:
        inner = unwrapped(model)
        arguments = inputs.named_arguments(inner, args, kwargs)
        shape = info.new_shape(model, key, inputs.tensor_names(arguments), tensors, self._training.optimized_among)
        call = shape.call
        call.rows = inputs.rows(shape.names, tensors, arguments, info.batch_first)
        call.sizes, call.chained = inputs.possible_batch_sizes(tensors), any(each.requires_grad for each in tensors)
        call.micro_batch = self._training.in_pipeline
        if call.grad and call.optimized:
            self._training.trained_models[info.number] = inner
        return shape

    def _examine(
        self, thread: ThreadState, info: ModelInfo, shape: Shape, tensors: list[torch.Tensor]
    ) -> _Examined | None:
        call, supervisor = shape.call, self._training.supervisor
        if (reason := self._why_unwatchable(call)) is not None:
            if call.flops is None:
                call.why_no_flops, shape.settled = reason, not tensor_readings.capturing()
                if not self._training.optimizers:  # a look at the model before training adds nothing to step 1
                    call.flops = 0.0
        elif info.flop_cache.wants_count(shape):
            named = enumerate(zip(shape.names, tensors, strict=True))
            tokens = TokenPaths({at: each for at, (name, each) in named if could_be_tokens(name, each)})
            audit = supervisor.audit_for(thread) if call.grad else None
            watch = OperatorWatch(supervisor, audit, tokens if self._follows_tokens else None, call.share)
            return _Examined(info, shape, tensors, watch)
        return _Examined(info, shape, tensors, None) if thread in supervisor.audits else None

    def _why_unwatchable(self, call: facts.Call) -> str | None:
        # Keras has optimizers of its own.
        if not (self._training.optimizers or self._training.hand.active) and current.fit is None:
            return "no optimizer was seen"
        if call.devices is None or call.devices.name in ("xla", "lazy", "hpu") or tensor_readings.capturing():
            return "operators can't be watched on this device"
        return None if can_watch() else UNWATCHABLE_RELEASE

    @dynamo.private
    def _learn(
        self, thread: ThreadState, model: torch.nn.Module, examined: _Examined
    ) -> tuple[facts.Call, Value | None]:
        shape, supervisor = examined.shape, self._training.supervisor
        try:
            call = shape.call
            if examined.watch is not None:
                began = thread_time()
                if examined.watch.met_compiled_code and not self._training.sees_compiled_graphs:
                    examined.watch.count.unknown = UNWATCHABLE_RELEASE
                call = examined.info.learn(model, shape, examined.watch, examined.tensors)
                supervisor.charge(thread_time() - began, call.grad)
            else:
                supervisor.exempt(thread, examined.first_node)
            return call, self._tokens(shape, examined.tensors) if shape.token_inputs else None
        except Exception as error:
            self.fail(error)
            return shape.call, None


def leave_model_call(thread: ThreadState, ours: ModuleCall | None) -> bool:
    """A module that calls `backward` is a trainer, not a model, so its call is dropped. False outside a module."""
    if isinstance(thread.inside, OperatorWatch):
        thread.inside.stop()
        return True
    if not isinstance(thread.inside, facts.Call):
        return False
    if ours is not None:  # the models that it goes on to call are to be seen
        ours.function.__code__ = ours.own_code
    return True


def _transformed() -> bool:
    """Whether the call is under a dispatch mode, or a `torch.func` transform such as `vmap`."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
