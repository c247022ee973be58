"""Accelerate and DeepSpeed, which divide and scale a loss on its way to `backward`, and save in several files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from types import ModuleType
from typing import Any

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.model.parameters import layers_of
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.optim.registry import Optimizers
from otel_train._internal.adapters.torch.optim.scalers import ScalerProbe
from otel_train._internal.core.pending import divide
from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.probe import Arguments, Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local


class EngineProbe(Probe):
    name = "watching Accelerate and DeepSpeed"

    def __init__(self, optimizers: Optimizers, updates: OptimizerProbe, scalers: ScalerProbe) -> None:
        super().__init__()
        self._optimizers, self._updates, self._scalers = optimizers, updates, scalers

    def install(self) -> None:
        """There is nothing to wrap until the script imports one."""

    def watch_accelerate(self, module: ModuleType) -> None:
        self.replace(module.Accelerator, "backward", wrapping.followed_by(module.Accelerator.backward, self._divided))

    def watch_deepspeed(self, module: ModuleType) -> None:
        engine = module.DeepSpeedEngine
        self.replace(engine, "__init__", wrapping.followed_by(engine.__init__, self._created))
        self.surround(engine, "backward", self._backward)
        self.surround(engine, "step", self._stepping)
        self.surround(engine, "save_checkpoint", _saving)
        self.surround(
            engine, "load_checkpoint", lambda given: checkpoint_files.recorded("load", given["load_dir"], False)
        )

    @dynamo.hidden
    def _divided(self, accelerator: Any, _: Any) -> None:
        if self.on and (micro_batches := getattr(accelerator, "gradient_accumulation_steps", 1)) > 1:
            local.thread.emit.loss_divided(micro_batches)

    @dynamo.hidden
    def _created(self, engine: Any, _: Any) -> None:
        if self.on and getattr(engine, "optimizer", None) is not None:
            self._optimizers.add_engine(each for layer in layers_of(engine) for each in layer._parameters.values())

    def _backward(self, given: Arguments) -> AbstractContextManager[None]:
        given = _named(given, "self", "loss", "retain_graph", "scale_wrt_gas")
        if (engine := given["self"]).fp16_enabled() and (loss := read(given["loss"])) is not None:
            micro_batches = engine.gradient_accumulation_steps() if given.get("scale_wrt_gas", True) else 1
            self._scalers.expect_scaled(divide(loss, micro_batches))
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _stepping(self, given: Arguments) -> Iterator[None]:
        """After an overflow the optimizer is not called, but the step counts."""
        engine, start, thread = _named(given, "self")["self"], perf_counter(), local.thread
        skipped, updates = engine.skipped_steps, thread.steps
        yield
        if engine.skipped_steps > skipped and thread.steps == updates:
            self._updates.report(engine.basic_optimizer, start, perf_counter())
        if engine.fp16_enabled() and thread.steps > updates and (scale := read(engine.optimizer.cur_scale)) is not None:
            thread.emit.scaled_update(scale, float(engine.skipped_steps > skipped))


def _named(given: Arguments, *names: str) -> Arguments:
    """DeepSpeed's decorators hide a method's signature."""
    return given if "self" in given else {**dict(zip(names, given["args"], strict=False)), **given["kwargs"]}


def _saving(given: Arguments) -> AbstractContextManager[None]:
    folder = checkpoint_files.path_of(given["save_dir"])
    tag = f"global_step{given['self'].global_steps}" if given["tag"] is None else str(given["tag"])
    return checkpoint_files.recorded("save", folder and os.path.join(folder, tag))
