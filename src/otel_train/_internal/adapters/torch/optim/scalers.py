"""Gradient scalers: the loss is reported unscaled, and an update that they skip is still a step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.optim.registry import Optimizers
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.pending import UNKNOWN, Value, add, divide
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local
from otel_train._internal.schema import features


class ScalerProbe(Probe):
    name = "watching gradient scalers"

    def __init__(self, optimizers: Optimizers, updates: OptimizerProbe) -> None:
        super().__init__()
        self._optimizers, self._updates = optimizers, updates
        self.in_use = False  # a loss may be scaled: ask `unscaled` for its value
        self._has_failed = False
        self._scaler: Callable[[], Any] = lambda: None
        self._scaled_in_run: Callable[[], object] = lambda: None
        self._scale: Value | None = None
        self._loss_before_scaling: Value | None = None  # kept only where the scaled loss may overflow
        self._scaled_losses = 0  # that have not reached `backward` yet
        self._scaled_in_step = 0

    def install(self) -> None:
        self._readable = features.is_available(features.LOSS_SCALE)
        self._watch(torch.amp.GradScaler, "scale", self._scaled)
        self._watch(torch.amp.GradScaler, "step", self._stepped)

    def watch_sharded(self, module: ModuleType) -> None:
        if "scale" in vars(module.ShardedGradScaler):
            self._watch(module.ShardedGradScaler, "scale", self._scaled)

    def fail(self, error: Exception) -> None:
        self.in_use = self._has_failed = True
        super().fail(error)

    def expect_scaled(self, loss: Value) -> None:
        """An engine is about to scale this loss."""
        self.in_use, self._loss_before_scaling = True, loss
        self._scaled_losses, self._scaled_in_step = 1, local.thread.steps

    def unscaled(self, loss: torch.Tensor) -> Value | None:
        """The value of a loss that has reached `backward`."""
        if self._has_failed:
            return UNKNOWN
        if not self._waiting():
            return read(loss)
        self._scaled_losses -= 1
        if self._loss_before_scaling is not None:
            return self._loss_before_scaling
        scaled = read(loss)
        return None if scaled is None else divide(scaled, self._scale or UNKNOWN)

    def scale_of(self, optimizer: Any) -> Value | None:
        """By which its gradients are multiplied just now. None where that can't be told."""
        if not self.in_use or self._scaled_in_run() is not local.thread.runs.current:
            return 1.0
        if self._has_failed or not self._readable or (scaler := self._scaler()) is None:
            return None
        if (state := scaler._per_optimizer_states.get(id(optimizer))) is None:
            return None
        return self._scale if state["stage"].name == "READY" else 1.0

    def _waiting(self) -> int:
        """A loss that was scaled before the last update will never reach `backward`."""
        return self._scaled_losses if self._scaled_in_step == local.thread.steps else 0

    def _watch(self, kind: Any, name: str, after: Callable[[Any, Any, float], None]) -> None:
        original = getattr(kind, name)

        @dynamo.transparent
        @stands_for(original)
        def wrapper(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return untraced(scaler, *args, **kwargs)  # Dynamo breaks the graph at a scaler anyway
            start = perf_counter()
            try:
                result = original(scaler, *args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise
            if self.on and getattr(scaler, "_enabled", True):
                after(scaler, args[0] if args else kwargs.get("outputs", kwargs.get("optimizer")), start)
            return result

        untraced = dynamo.untraced(wrapper)
        self.replace(kind, name, wrapper)

    @dynamo.private
    def _scaled(self, scaler: Any, outputs: Any, start: float) -> None:
        try:
            self.in_use, self._scaler = True, weakref.ref(scaler)
            self._scaled_in_run = weakref.ref(local.thread.runs.current)
            # In half precision the product can overflow where the loss itself is fine.
            may_overflow = getattr(outputs, "dtype", None) == torch.float16 and outputs.dim() > 0
            self._loss_before_scaling = read(outputs) if may_overflow else None
            self._scale = (read(scaler._scale) if self._readable else None) or UNKNOWN
            self._scaled_losses = self._waiting() + (len(outputs) if isinstance(outputs, list | tuple) else 1)
            self._scaled_in_step = local.thread.steps
        except Exception as error:
            self.fail(error)

    @dynamo.hidden
    def _stepped(self, scaler: Any, optimizer: Any, start: float) -> None:
        try:
            updated = any(known.update_began >= start for known in list(self._optimizers.known.values()))
            if not updated and isinstance(optimizer, torch.optim.Optimizer):
                self._updates.report(optimizer, start, perf_counter())
            skipped = self._skipped(scaler, optimizer, updated)
            local.thread.emit.scaled_update(self._scale or UNKNOWN, skipped)
        except Exception as error:
            self.fail(error)

    def _skipped(self, scaler: Any, optimizer: Any, updated: bool) -> Value | None:
        if isinstance(optimizer, torch.optim.Optimizer) and not getattr(optimizer, "_step_supports_amp_scaling", False):
            return float(not updated)
        # A fused optimizer is always called, and skips the update on the device.
        found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] if self._readable else {}
        return functools.reduce(add, map(read, found.values()), None)
