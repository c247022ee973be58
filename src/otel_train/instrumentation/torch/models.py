"""Calls of a model from outside any other: their time, samples, tokens and FLOPs.

`Module.__call__` is wrapped, because global hooks slow every layer and don't see keyword arguments, and hooks
on the model would be saved and copied with it. A layer inside a model pays one test of a flag.
"""

from __future__ import annotations

import functools
import weakref
from time import perf_counter
from typing import Any

import torch

from otel_train.core import facts
from otel_train.core.later import Reading
from otel_train.instrumentation.patches import Probe
from otel_train.instrumentation.torch import dynamo, inputs
from otel_train.instrumentation.torch.flops import COMPILED, OperatorWatch, can_watch
from otel_train.instrumentation.torch.model_info import ModelInfo, Shape, unwrapped
from otel_train.instrumentation.torch.training import Training
from otel_train.readings import tensors as tensor_readings
from otel_train.session import ThreadState, local, session

_MAX_SHAPES = 1024
_COUNTS_PER_SHAPE = 2  # the second shows whether the work depends on the data or on chance
# Watching an operator costs some tens of microseconds, so these hold counting to about 1 s and then 1%.
_FIRST_OPERATORS = 20_000
_OPERATORS_PER_SECOND = 200
_NO_GRAD_SHARE = 0.25  # evaluation and generation must not use up what training needs

_Tensor = torch.Tensor
_in_flight = tensor_readings.in_flight
_grad_enabled = torch.is_grad_enabled
_jit_tracing = torch._C._get_tracing_state


class _Watched:
    """A call whose operators are being watched."""

    def __init__(self, info: ModelInfo, shape: Shape, tensors: list[torch.Tensor]) -> None:
        self.info, self.shape, self.tensors = info, shape, tensors
        named = enumerate(zip(shape.names, tensors, strict=True))
        self.watch = OperatorWatch({at: each for at, (name, each) in named if inputs.could_be_tokens(name, each)})


class ModelProbe(Probe):
    name = "watching models"

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training
        self._models: dict[int, ModelInfo] = {}
        self._operators = {True: 0, False: 0}  # watched so far, with gradients and without
        self._since = perf_counter()

    def install(self) -> None:
        original, training, is_tracing = torch.nn.Module.__call__, self._training, dynamo.is_tracing
        # PyTorch's own `__call__` only chooses between two methods. Choosing here saves a frame for each layer.
        stock = original is getattr(torch.nn.Module, "_wrapped_call_impl", None)

        @dynamo.transparent
        @functools.wraps(original)
        def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing():
                return original(module, *args, **kwargs)
            # The training thread's flag is the cheaper to reach, and other threads' calls don't count.
            if (
                session.owner.inside
                or (thread := local.thread).inside
                or (seen := self._before(thread, module, args, kwargs)) is None
            ):
                if stock and module._compiled_call_impl is None:
                    return module._call_impl(*args, **kwargs)
                return original(module, *args, **kwargs)
            call, tokens, watched = seen
            start = perf_counter()
            try:
                thread.inside = marker = watched or call
                if watched:
                    watched.watch.start()
                if stock and module._compiled_call_impl is None:
                    result = module._call_impl(*args, **kwargs)
                else:
                    result = original(module, *args, **kwargs)
                end = perf_counter() if thread.inside is marker else None
            finally:
                thread.inside = False
                if watched:
                    watched.watch.stop()
            if end is not None:
                if watched:
                    tokens = self._learn(watched)
                thread.append((facts.FORWARD, start, end, call, tokens, training.repeating))
            return result

        self.replace(torch.nn.Module, "__call__", __call__)

    @dynamo.hidden
    def _before(
        self, thread: ThreadState, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[facts.Call, Reading | None, _Watched | None] | None:
        """None for what is no model call: a loss or a transform, tracing, or recomputation in a backward pass."""
        if not self.on:
            return None
        try:
            training = self._training
            info = self._models.get(id(model))
            if info is None or info.generation != training.generation:
                info = self._meet(model)
            if info is None or not info.parameter_tables or _jit_tracing():
                return None
            if training.in_backward and torch._C._current_graph_task_id() != -1:
                return None
            if len(args) == 1 and not kwargs and type(only := args[0]) is _Tensor and not only.is_nested:
                tensors, key = [only], [only.shape, only.requires_grad, _grad_enabled(), model.training]
            else:
                tensors, key = inputs.flat_inputs(args, kwargs)
                key += _grad_enabled(), model.training
            for table in info.parameter_tables:
                for name, parameter in table.items():
                    if parameter is not None and not parameter.requires_grad:
                        key += id(table), name
            shape = info.latest
            if shape is None or key != shape.key:
                shape = info.latest = info.shapes.get(tuple(key))
            if shape is None or shape.counts < _COUNTS_PER_SHAPE:
                if _transformed():
                    return None
                if shape is None:
                    shape = info.shapes[tuple(key)] = self._new_shape(info, model, args, kwargs, tensors)
                    shape.key = key
                if self._may_watch(shape):
                    return shape.call, None, _Watched(info, shape, tensors)
                shape.counts = _COUNTS_PER_SHAPE
            if thread.attention:
                session.attend(thread)
            if _in_flight and thread is session.owner:
                tensor_readings.collect()
            counted = shape.token_inputs and shape.call.grad
            return shape.call, inputs.count_tokens(shape.token_inputs, tensors) if counted else None, None
        except Exception as error:
            self.fail(error)
            return None

    def _meet(self, model: torch.nn.Module) -> ModelInfo | None:
        # A module whose constructor has not run, or one with nothing to learn.
        if not hasattr(model, "_modules") or not (model._modules or model._parameters):
            return None
        inner, key = unwrapped(model), id(model)
        if key in self._models:
            same: ModelInfo | None = self._models[key]
        else:
            same = None if inner is model else self._meet(inner)
        info = ModelInfo(model, same.number if same else None, self._training.generation)
        info.reference = weakref.ref(model, lambda _: self._models.pop(key, None))
        self._models[key] = info
        return info

    def _new_shape(
        self,
        info: ModelInfo,
        model: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
    ) -> Shape:
        if len(info.shapes) >= _MAX_SHAPES:
            del info.shapes[next(iter(info.shapes))]
        shape = info.new_shape(model, args, kwargs, tensors, self._training.optimized_ids())
        if shape.call.grad and shape.call.optimized:
            self._training.trained_models[info.number] = unwrapped(model)
        return shape

    def _may_watch(self, shape: Shape) -> bool:
        call = shape.call
        allowed = _FIRST_OPERATORS + (perf_counter() - self._since) * _OPERATORS_PER_SECOND
        if dynamo.in_use():
            reason = COMPILED
        elif not self._training.optimizers:
            reason = "no optimizer was seen"
        elif call.devices is None or call.devices.name in ("xla", "lazy", "hpu") or tensor_readings.capturing():
            reason = "operators can't be watched on this device"
        elif not can_watch():
            reason = "operators can't be watched in this release of PyTorch"
        elif self._operators[call.grad] > allowed * (1 if call.grad else _NO_GRAD_SHARE):
            reason = "too many different input shapes to count them all"
        else:
            return call.why_no_flops is None
        if not shape.counts:
            call.why_no_flops = reason
        return False

    @dynamo.hidden
    def _learn(self, watched: _Watched) -> Reading | None:
        try:
            shape, watch = watched.shape, watched.watch
            if dynamo.in_use():
                watch.unknown = COMPILED
            self._operators[shape.call.grad] += watch.operators
            watched.info.learn(shape, watch, watched.tensors)
            return inputs.count_tokens(shape.token_inputs, watched.tensors) if shape.call.grad else None
        except Exception as error:
            self.fail(error)
            return None


def leave_model_call(thread: ThreadState) -> bool:
    """A backward pass inside a module shows that it is a trainer, not a model. False if in no module."""
    if isinstance(thread.inside, _Watched):
        thread.inside.watch.stop()
        return True
    return isinstance(thread.inside, facts.Call)


def _transformed() -> bool:
    """Whether the call is being traced, mapped or watched by someone else."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
