"""Gradient scalers: the loss is reported unscaled, and an update that they skip is still a step."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
        self._watch(torch.amp.GradScaler, "scale", self._scaled)
        self._watch(torch.amp.GradScaler, "step", self._stepped)

    def watch_sharded(self, module: ModuleType) -> None:
        if "scale" in vars(module.ShardedGradScaler):
            self._watch(module.ShardedGradScaler, "scale", self._scaled)

    def fail(self, error: Exception) -> None:
        self._training.scaling = self._training.scaled_unseen = True
        super().fail(error)

    def _watch(self, kind: Any, name: str, after: Callable[[Any, Any, float], None]) -> None:
        original = getattr(kind, name)

        @dynamo.transparent
        @functools.wraps(original)
        def wrapper(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return untraced(scaler, *args, **kwargs)  # Dynamo breaks the graph at a scaler anyway
            start = perf_counter()
            result = original(scaler, *args, **kwargs)
            if self.on and scaler._enabled:
                after(scaler, args[0] if args else kwargs.get("outputs", kwargs.get("optimizer")), start)
            return result

        untraced = dynamo.untraced(wrapper)
        self.replace(kind, name, wrapper)

    @dynamo.hidden
    def _scaled(self, scaler: Any, outputs: Any, start: float) -> None:
        try:
            training = self._training
            training.scaling = True
            # In half precision the product can overflow where the loss itself is fine.
            may_overflow = getattr(outputs, "dtype", None) == torch.float16 and outputs.dim() > 0
            training.loss_scale = UNKNOWN if may_overflow else read(scaler._scale) or UNKNOWN
            training.scaled_losses += len(outputs) if isinstance(outputs, list | tuple) else 1
        except Exception as error:
            self.fail(error)

    @dynamo.hidden
    def _stepped(self, scaler: Any, optimizer: Any, start: float) -> None:
        try:
            updated = any(known.update_began >= start for known in list(self._training.optimizers.values()))
            if not updated and isinstance(optimizer, torch.optim.Optimizer):
                self._optimizers.report(optimizer, start, perf_counter())
        except Exception as error:
            self.fail(error)
