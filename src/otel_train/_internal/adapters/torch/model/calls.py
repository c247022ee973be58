"""Outermost calls of a model: their time, samples, tokens and FLOPs.

`Module.__call__` is wrapped, because global hooks slow every layer and don't see keyword arguments, and hooks
on the model would be saved and copied with it. `module_calls.py` keeps the wrapper out of the layers' calls.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter, thread_time
from typing import Any, TypeAlias

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.flops.cache import FlopCache
from otel_train._internal.adapters.torch.flops.interceptions import watches
from otel_train._internal.adapters.torch.flops.operators import next_node
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.flops.watch import UNWATCHABLE_RELEASE, OperatorWatch, call_layer, can_watch
from otel_train._internal.adapters.torch.model import inputs
from otel_train._internal.adapters.torch.model.info import ModelInfo, Shape, unwrapped
from otel_train._internal.adapters.torch.model.module_calls import ModuleCall
from otel_train._internal.adapters.torch.model.parameters import layers_of
from otel_train._internal.adapters.torch.model.token_paths import TokenPaths
from otel_train._internal.adapters.torch.model.tokens import Unlabelled, count_tokens
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, Optimizers
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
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
_reference = weakref.ref


class _Examined:
    """A call whose FLOPs are being counted. With no `watch`, one whose autograd nodes an audit must accept."""

    def __init__(self, info: ModelInfo, shape: Shape, tensors: list[torch.Tensor], watch: OperatorWatch | None) -> None:
        self.info, self.shape, self.tensors, self.watch = info, shape, tensors, watch
        self.first_node = next_node()


# The call, its tokens, how it is examined, its model, and its first autograd node if its nodes are to be counted.
_Seen: TypeAlias = tuple[facts.Call, Value | None, _Examined | None, ModelInfo, int | None]


class ModelProbe(Probe):
    name = "watching models"

    def __init__(
        self, optimizers: Optimizers, backward: BackwardPass, supervisor: Supervisor, timer: PhaseTimer
    ) -> None:
        super().__init__()
        self._optimizers, self._backward, self._supervisor, self._timer = optimizers, backward, supervisor, timer
        self._trainers: set[ThreadState] = set()
        self._is_shared = False  # several threads train, so the wrapper must stay in place for all
        self._models: dict[int, ModelInfo] = {}
        self._trained: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._module_call: ModuleCall | None = None
        self.inputs_wanted = 0  # of so many more training calls
        self.on_inputs: Callable[[ThreadState, torch.nn.Module, list[torch.Tensor]], None] = lambda *_: None
        self._sees_compiled_graphs = self._in_pipeline = self._has_traced = False

    def expect_calls_on(self, thread: ThreadState) -> None:
        """It has an optimizer, so its calls are no part of whatever the training thread is doing at the time."""
        thread.trains, self._trainers = True, {thread, *(each for each in list(self._trainers) if each.is_alive())}
        if len(self._trainers) > 1 and (ours := self._module_call) is not None:
            self._is_shared, ours.function.__code__ = True, ours.own_code

    def trained_parameters(self) -> Iterator[int]:
        """The ids of those of each model that has been trained, frozen ones too."""
        layers = (layer for model in list(self._trained.values()) for layer in layers_of(model))
        return (id(each) for layer in layers for each in layer._parameters.values())

    def trained_models(self) -> list[torch.nn.Module]:
        return list(self._trained.values())

    def called_layers(self) -> set[int]:
        return {key for info in list(self._models.values()) for key in info.called_layers}

    def latest_inputs(self) -> list[torch.Tensor]:
        """Those of each model that are still alive, and were made by no other."""
        alive = (each() for info in list(self._models.values()) for each in info.latest_inputs)
        return [each for each in alive if each is not None and not each.requires_grad]

    def forget_trained(self) -> None:
        self._trained.clear()

    def expect_compiled_graphs(self) -> None:
        """From now on each compiled graph reports its own FLOPs."""
        self._sees_compiled_graphs = True

    @contextlib.contextmanager
    def micro_batches(self) -> Iterator[None]:
        """The calls inside are a pipeline's."""
        self._in_pipeline = True
        try:
            yield
        finally:
            self._in_pipeline, local.thread.unlabelled = False, None

    def leave_call(self, thread: ThreadState) -> bool:
        """A module that calls `backward` is a trainer, not a model, so its call is dropped. False outside a module."""
        if isinstance(thread.inside, OperatorWatch):
            thread.inside.stop()
            return True
        if not isinstance(thread.inside, facts.Call):
            return False
        if (ours := self._module_call) is not None:  # the models that it goes on to call are to be seen
            ours.function.__code__ = ours.own_code
        return True

    def install(self) -> None:
        self._jit_tracing, self._follows_tokens = torch._C._get_tracing_state, features.is_available(features.TOKENS)
        original, backward, timer = torch.nn.Module.__call__, self._backward, self._timer

        @dynamo.transparent
        @skipped_by_warnings
        def observed(thread: ThreadState, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            leader = thread.runs.training_thread
            if (
                thread.inside
                or (leader.inside and not thread.trains)
                or (seen := self._before(thread, model, args, kwargs)) is None
            ):
                return call_layer(original, model, args, kwargs) if watches else original(model, *args, **kwargs)
            call, tokens, examined, info, first_node = seen
            watch = examined and examined.watch
            # Dynamo's guards and the profiler both know the function by its code.
            steps_aside = (
                info.is_eager
                and not examined
                and thread is leader
                and not (self._is_shared or watch or watches or torch._C._autograd._profiler_enabled())
            )
            unhook = self._time_layers(info, call) if timer.on and steps_aside else None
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
                    if unhook:
                        unhook()
                thread.inside = False
                if watch:
                    watch.stop()
            if end is not None:
                if examined:
                    call, tokens = self._learn(thread, model, examined)
                elif first_node is not None and (nodes := next_node() - first_node) != info.latest_nodes:
                    call = self._look_for_a_freeze(info, nodes) or call
                thread.emit.forward(start, end, call, tokens, backward.is_repeat)
                if timer.on:
                    timer.mark("other")
            return result

        ours = self._module_call = ModuleCall(original, observed)
        function, own_code, stock_code = ours.function, ours.own_code, ours.stock_code
        self.replace(torch.nn.Module, "__call__", function)

    @dynamo.hidden
    def _before(
        self, thread: ThreadState, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Seen | None:
        """None if this is not a model call, but a loss, a transform, tracing or recomputation in a backward pass."""
        if not self.on:
            return None
        try:
            with dynamo.no_torch_function():
                entered, optimizers, supervisor = perf_counter(), self._optimizers, self._supervisor
                if optimizers.by_hand.weights:
                    optimizers.by_hand.look()
                info = self._models.get(id(model))
                if info is None or info.generation != optimizers.generation:
                    info = self._inspect(model)
                if info is None or not info.parameter_tables:
                    return None
                if (self._jit_tracing() or self._has_traced) and self._is_for_a_trace():
                    return None
                if self._backward.running and self._backward.is_on_this_thread():
                    return None
                if len(args) == 1 and not kwargs and type(only := args[0]) is _Tensor and not only.is_nested:
                    tensors, key = [only], [only.shape, only.requires_grad, _grad_enabled(), model.training]
                    info.latest_inputs = (_reference(only),)
                else:
                    tensors, key = inputs.flat_inputs(args, kwargs)
                    key += _grad_enabled(), model.training
                    info.latest_inputs = [_reference(each) for each in tensors if type(each) is _Tensor]
                key.append(info.freezing.state())
                shape, examined = info.latest, None
                if shape is None or key != shape.key:
                    shape = info.choose_shape(key)
                if _in_flight and thread is thread.runs.training_thread:
                    tensor_readings.collect()
                if thread.must_check_in:
                    self._check_in(thread)
                if shape is None or not shape.settled or supervisor.checking or supervisor.audits:
                    if _transformed():
                        return None
                    if info.freezing.is_assumed:
                        key[-1] = info.freezing.read()
                        shape = info.choose_shape(key)
                    shape = shape or self._new_shape(info, model, key, args, kwargs, tensors)
                    examined = self._examine(thread, info, shape, tensors)
                if self.inputs_wanted and shape.call.grad and shape.call.optimized:
                    self.inputs_wanted -= 1
                    self.on_inputs(thread, model, tensors)
                spent.seconds += perf_counter() - entered
                if self._timer.on:
                    self._timer.mark("forward")
                tokens = self._tokens(thread, shape, tensors) if shape.token_inputs and not examined else None
                return shape.call, tokens, examined, info, next_node() if info.freezing.is_assumed else None
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.hidden
    def _time_layers(self, info: ModelInfo, call: facts.Call) -> Callable[[], None] | None:
        try:
            fixed_work = self._timer.fixed_work
            is_wanted = fixed_work.device is not None and call.grad and not tensor_readings.capturing()
            return fixed_work.hook(layer() for layer in info.timed_layers) if is_wanted else None
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.private
    def _look_for_a_freeze(self, info: ModelInfo, nodes: int) -> facts.Call | None:
        try:
            return info.after_other_nodes(nodes, self._supervisor.check_soon)
        except Exception as error:
            self.fail(error)
            return None

    def _is_for_a_trace(self) -> bool:
        """`torch.jit.trace` also calls the model with no gradients, to check what it has traced."""
        if self._jit_tracing():
            self._has_traced = True
            return True
        frames = () if _grad_enabled() else frames_up_to(sys._getframe())
        return any(frame.f_globals.get("__name__") == "torch.jit._trace" for frame in frames)

    def _tokens(self, thread: ThreadState, shape: Shape, tensors: list[torch.Tensor]) -> Value | None:
        if not shape.call.grad:
            return None
        if self._optimizers.known:
            thread.unlabelled = Unlabelled.of(shape.token_inputs, tensors)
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
        info = ModelInfo(model, same.number if same else None, self._optimizers.generation, FlopCache(self._supervisor))
        info.reference = weakref.ref(model, lambda _: self._models.pop(key, None))
        self._models[key], self._optimizers.by_hand.saw_model = info, True
        return info

    def _check_in(self, thread: ThreadState) -> None:
        if runs.current.number is None:
            self._supervisor.restart_checks()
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
        shape = info.new_shape(model, key, inputs.tensor_names(arguments), tensors, self._optimizers.optimized_among)
        call = shape.call
        call.rows = inputs.rows(shape.names, tensors, arguments, info.batch_first)
        if tensors and tensors[0].dim() == 1 and info.could_be_tokens(shape.names[0], tensors[0]):
            call.rows = None  # the rows of a batch, or packed documents, have been joined
        call.sizes, call.chained = inputs.possible_batch_sizes(tensors), any(each.requires_grad for each in tensors)
        call.micro_batch = self._in_pipeline
        if call.grad and call.optimized:
            self._trained[info.number] = inner
        return shape

    def _examine(
        self, thread: ThreadState, info: ModelInfo, shape: Shape, tensors: list[torch.Tensor]
    ) -> _Examined | None:
        call, supervisor = shape.call, self._supervisor
        if shape.counts and tensor_readings.capturing():  # its replays are as the calls that warmed it up
            info.flop_cache.wants_count(shape, may_count=False)
        elif (reason := self._why_unwatchable(call)) is not None:
            if call.flops is None:
                call.why_no_flops, shape.settled = reason, not tensor_readings.capturing()
                if not self._optimizers.known:  # a look at the model before training adds nothing to step 1
                    call.flops = 0.0
        elif info.flop_cache.wants_count(shape):
            named = enumerate(zip(shape.names, tensors, strict=True))
            tokens = TokenPaths({at: each for at, (name, each) in named if info.could_be_tokens(name, each)})
            audit = supervisor.audit_for(thread) if call.grad else None
            watch = OperatorWatch(supervisor, audit, tokens if self._follows_tokens else None, call.share)
            watch.has_layer = info.has_layer
            return _Examined(info, shape, tensors, watch)
        return _Examined(info, shape, tensors, None) if thread in supervisor.audits else None

    def _why_unwatchable(self, call: facts.Call) -> str | None:
        # Keras has optimizers of its own.
        if not (self._optimizers.known or self._optimizers.by_hand.active) and current.fit is None:
            return "no optimizer was seen"
        if call.devices is None or call.devices.name in ("xla", "lazy", "hpu") or tensor_readings.capturing():
            return "operators can't be watched on this device"
        return None if can_watch() else UNWATCHABLE_RELEASE

    @dynamo.private
    def _learn(
        self, thread: ThreadState, model: torch.nn.Module, examined: _Examined
    ) -> tuple[facts.Call, Value | None]:
        shape, supervisor = examined.shape, self._supervisor
        try:
            call = shape.call
            if examined.watch is not None:
                began = thread_time()
                if examined.watch.met_compiled_code and not self._sees_compiled_graphs:
                    examined.watch.count.unknown = UNWATCHABLE_RELEASE
                call = examined.info.learn(model, shape, examined.watch, examined.tensors)
                supervisor.charge(thread_time() - began, call.grad)
            else:
                supervisor.exempt(thread, examined.first_node)
            return call, self._tokens(thread, shape, examined.tensors) if shape.token_inputs else None
        except Exception as error:
            self.fail(error)
            return shape.call, None


def _transformed() -> bool:
    """Whether the call is under a dispatch mode, or a `torch.func` transform such as `vmap`."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
