"""Gradient scalers: the loss is reported unscaled, and an update that they skip is still a step."""

from __future__ import annotations

import functools
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from otel_train.core.later import UNKNOWN
from otel_train.instrumentation.patches import Probe
from otel_train.instrumentation.torch import dynamo
from otel_train.instrumentation.torch.optimizers import OptimizerProbe
from otel_train.instrumentation.torch.training import Training
from otel_train.readings import read


class ScalerProbe(Probe):
    name = "watching gradient scalers"

    def __init__(self, training: Training, optimizers: OptimizerProbe) -> None:
        super().__init__()
        self._training = training
        self._optimizers = optimizers

    def install(self) -> None:
        self._watch_scale(torch.amp.GradScaler)
        original = torch.amp.GradScaler.step

        @dynamo.transparent
        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or not self.on or not scaler._enabled:
                return original(scaler, optimizer, *args, **kwargs)
            start = perf_counter()
            result = original(scaler, optimizer, *args, **kwargs)
            self._stepped(optimizer, start)
            return result

        self.replace(torch.amp.GradScaler, "step", step)

    def watch_sharded(self, module: ModuleType) -> None:
        if "scale" in vars(module.ShardedGradScaler):
            self._watch_scale(module.ShardedGradScaler)

    def fail(self, error: Exception) -> None:
        self._training.scaled_unseen = True
        super().fail(error)

    def _watch_scale(self, kind: Any) -> None:
        original, training = kind.scale, self._training

        @dynamo.at_trace_time
        def note_compiled_scaling() -> bool:
            training.scaled_unseen = True
            return True

        @dynamo.transparent
        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if scaler._enabled:
                if dynamo.is_tracing():
                    note_compiled_scaling()
                elif self.on:
                    self._scaled(scaler, outputs)
            return scaled

        self.replace(kind, "scale", scale)

    @dynamo.hidden
    def _scaled(self, scaler: Any, outputs: Any) -> None:
        try:
            training = self._training
            # In half precision the product can overflow where the loss itself is fine.
            may_overflow = getattr(outputs, "dtype", None) == torch.float16 and outputs.dim() > 0
            training.loss_scale = UNKNOWN if may_overflow else read(scaler._scale) or UNKNOWN
            training.scaled_losses += len(outputs) if isinstance(outputs, list | tuple) else 1
        except Exception as error:
            self.fail(error)

    @dynamo.hidden
    def _stepped(self, optimizer: Any, start: float) -> None:
        try:
            updated = any(known.update_began >= start for known in list(self._training.optimizers.values()))
            if not updated and isinstance(optimizer, torch.optim.Optimizer):
                self._optimizers.report(optimizer, start, perf_counter())
        except Exception as error:
            self.fail(error)
