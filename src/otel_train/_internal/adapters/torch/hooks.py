"""All the PyTorch probes, put in and taken out together."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.backward import BackwardProbe
from otel_train._internal.adapters.torch.checkpoints import CheckpointProbe
from otel_train._internal.adapters.torch.clipping import ClippingProbe
from otel_train._internal.adapters.torch.compiled import CompiledProbe
from otel_train._internal.adapters.torch.loaders import LoaderProbe
from otel_train._internal.adapters.torch.models import ModelProbe
from otel_train._internal.adapters.torch.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.samplers import SamplerProbe
from otel_train._internal.adapters.torch.scalers import ScalerProbe
from otel_train._internal.adapters.torch.schedules import ScheduleProbe
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.hooks.progress_bars import ProgressBarProbe


class Hooks:
    def __init__(self) -> None:
        for method in filter(inspect.isfunction, vars(Emitter).values()):  # hooks call them between compiled regions
            dynamo.transparent(method)
        training = Training()
        schedules, samplers = ScheduleProbe(), SamplerProbe()
        optimizers = OptimizerProbe(training, schedules)
        self._compiled = CompiledProbe(training)
        self._bars = ProgressBarProbe(dynamo.hidden)
        self._scalers = ScalerProbe(training, optimizers)
        self._checkpoints = CheckpointProbe()
        self._probes: list[Probe] = [
            samplers,
            LoaderProbe(training.timer, samplers),
            ModelProbe(training),
            BackwardProbe(training, optimizers),
            optimizers,
            self._scalers,
            ClippingProbe(training),
            self._checkpoints,
            schedules,
            self._compiled,
            self._bars,
        ]

    def install(self, after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
        for probe in self._probes:
            try:
                probe.install()
            except Exception as error:
                probe.fail(error)
        after_import("torch._dynamo.output_graph", self._compiled.watch_dynamo)
        after_import("torch._dynamo.trace_rules", self._compiled.watch_rules)
        after_import("tqdm.std", self._bars.watch_tqdm)
        after_import("safetensors.torch", self._checkpoints.watch_safetensors)
        after_import("torch.distributed.checkpoint", self._checkpoints.watch_distributed)
        after_import("torch.distributed.fsdp.sharded_grad_scaler", self._scalers.watch_sharded)

    def remove(self) -> None:
        for probe in self._probes:
            probe.remove()
