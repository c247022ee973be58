"""Gradient scalers: the loss is reported unscaled, and an update that they skip is still a step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.pending import UNKNOWN, Value, add
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local
from otel_train._internal.schema import features


class ScalerProbe(Probe):
    name = "watching gradient scalers"

    def __init__(self, training: Training, optimizers: OptimizerProbe) -> None:
        super().__init__()
        self._training = training
        self._optimizers = optimizers

    def install(self) -> None:
        self._readable = features.is_available(features.LOSS_SCALE)
        self._watch(torch.amp.GradScaler, "scale", self._scaled)
        self._watch(torch.amp.GradScaler, "step", self._stepped)

    def watch_sharded(self, module: ModuleType) -> None:
        if "scale" in vars(module.ShardedGradScaler):
            self._watch(module.ShardedGradScaler, "scale", self._scaled)

    def fail(self, error: Exception) -> None:
        self._training.scaling = self._training.scale_unknown = True
        super().fail(error)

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
            training = self._training
            training.scaling = True
            # In half precision the product can overflow where the loss itself is fine.
            may_overflow = getattr(outputs, "dtype", None) == torch.float16 and outputs.dim() > 0
            training.loss_before_scaling = read(outputs) if may_overflow else None
            training.loss_scale = (read(scaler._scale) if self._readable else None) or UNKNOWN
            training.scaled_losses += len(outputs) if isinstance(outputs, list | tuple) else 1
        except Exception as error:
            self.fail(error)

    @dynamo.hidden
    def _stepped(self, scaler: Any, optimizer: Any, start: float) -> None:
        try:
            updated = any(known.update_began >= start for known in list(self._training.optimizers.values()))
            if not updated and isinstance(optimizer, torch.optim.Optimizer):
                self._optimizers.report(optimizer, start, perf_counter())
            skipped = self._skipped(scaler, optimizer, updated)
            local.thread.emit.scaled_update(self._training.loss_scale or UNKNOWN, skipped)
        except Exception as error:
            self.fail(error)

    def _skipped(self, scaler: Any, optimizer: Any, updated: bool) -> Value | None:
        if isinstance(optimizer, torch.optim.Optimizer) and not getattr(optimizer, "_step_supports_amp_scaling", False):
            return float(not updated)
        # A fused optimizer is always called, and skips the update on the device.
        found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] if self._readable else {}
        return functools.reduce(add, map(read, found.values()), None)
