"""All the PyTorch probes, installed and removed together."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import ModuleType

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.checkpoints import CheckpointProbe
from otel_train._internal.adapters.torch.compilations import CompilationProbe
from otel_train._internal.adapters.torch.cuda_graphs import GraphProbe
from otel_train._internal.adapters.torch.data.loaders import LoaderProbe
from otel_train._internal.adapters.torch.data.samplers import SamplerProbe
from otel_train._internal.adapters.torch.distributed.contexts import ContextProbe
from otel_train._internal.adapters.torch.distributed.peers import PeerProbe
from otel_train._internal.adapters.torch.distributed.pipelines import PipelineProbe
from otel_train._internal.adapters.torch.distributed.replicas import Replicas
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.learning.probe import LearningProbe
from otel_train._internal.adapters.torch.memory import MemoryProbe
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.model.compiled import CompiledProbe
from otel_train._internal.adapters.torch.model.generation import GenerationProbe
from otel_train._internal.adapters.torch.optim.backward import BackwardProbe
from otel_train._internal.adapters.torch.optim.clipping import ClippingProbe
from otel_train._internal.adapters.torch.optim.engines import EngineProbe
from otel_train._internal.adapters.torch.optim.optimizers import OptimizerProbe
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, Optimizers
from otel_train._internal.adapters.torch.optim.scalers import ScalerProbe
from otel_train._internal.adapters.torch.optim.schedules import ScheduleProbe
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.hooks.plan.progress_bars import ProgressBarProbe
from otel_train._internal.hooks.probe import Arguments, Probe
from otel_train._internal.runtime import ThreadState, runs
from otel_train._internal.schema import features


class Hooks:
    def __init__(self) -> None:
        for method in filter(inspect.isfunction, vars(Emitter).values()):  # hooks call them between compiled regions
            dynamo.transparent(method)
        dynamo.transparent(ThreadState.phase)
        known, backward, supervisor, timer = Optimizers(), BackwardPass(), Supervisor(), PhaseTimer()
        schedules, samplers, replicas = ScheduleProbe(), SamplerProbe(), Replicas(timer)
        models = ModelProbe(known, backward, supervisor, timer)
        learning = LearningProbe(known, backward, models, schedules, replicas)
        optimizers = OptimizerProbe(known, backward, models, schedules, supervisor, timer, learning)
        self._compiled = CompiledProbe(known, backward, models, supervisor, timer)
        self._compilations = CompilationProbe(backward)
        self._bars = ProgressBarProbe(dynamo.hidden)
        self._scalers = ScalerProbe(known, optimizers)
        self._checkpoints = CheckpointProbe(known, learning.loaded)
        learning.scale_of = self._scalers.scale_of
        self._engines = EngineProbe(known, optimizers, self._scalers)
        self._peers, self._contexts = PeerProbe(replicas), ContextProbe()
        self._pipelines, self._generation = (
            PipelineProbe(known, backward, models, supervisor, timer),
            GenerationProbe(known),
        )
        # Each with the feature whose private names it needs, if any.
        self._probes: dict[Probe, features.Feature | None] = {
            samplers: features.BATCHES,
            LoaderProbe(samplers, known.by_hand, timer): features.BATCHES,
            models: features.MODEL_CALLS,
            BackwardProbe(
                backward, known, optimizers, self._scalers, models, replicas, supervisor, timer, learning
            ): features.BACKWARD,
            optimizers: None,
            GraphProbe(optimizers): None,
            self._scalers: None,
            ClippingProbe(self._scalers, learning): None,
            learning: None,
            self._checkpoints: None,
            schedules: features.SCHEDULES,
            self._compiled: None,
            self._compilations: None,
            MemoryProbe(models, known): features.MODEL_CALLS,
            self._bars: None,
            self._engines: None,
            self._pipelines: None,
            self._generation: None,
            self._peers: None,
            self._contexts: None,
        }
        if not dynamo.CAN_SKIP_FRAMES:
            self._probes[_CompileGuard(self.remove)] = None

    def install(self, after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
        for probe, feature in self._probes.items():
            try:
                if feature is None or features.is_available(feature):
                    probe.install()
            except Exception as error:
                probe.fail(error)
        for module, probe, watch in (
            ("torch._dynamo.output_graph", self._compiled, self._compiled.watch_dynamo),
            ("torch._dynamo.trace_rules", self._compiled, self._compiled.watch_rules),
            ("torch._dynamo.convert_frame", self._compilations, self._compilations.watch),
            ("tqdm.std", self._bars, self._bars.watch_tqdm),
            ("safetensors.torch", self._checkpoints, self._checkpoints.watch_safetensors),
            ("torch.distributed.checkpoint", self._checkpoints, self._checkpoints.watch_distributed),
            ("torch.distributed.fsdp.sharded_grad_scaler", self._scalers, self._scalers.watch_sharded),
            ("torch.distributed.pipelining.schedules", self._pipelines, self._pipelines.watch),
            ("torch.distributed._functional_collectives", self._peers, self._peers.watch_functional),
            ("torch.distributed.tensor.experimental._attention", self._contexts, self._contexts.watch),
            (
                "torch.distributed.tensor.experimental._context_parallel._attention",
                self._contexts,
                self._contexts.watch,
            ),
            ("accelerate.accelerator", self._engines, self._engines.watch_accelerate),
            ("deepspeed.runtime.engine", self._engines, self._engines.watch_deepspeed),
            ("transformers.generation.utils", self._generation, self._generation.watch),
        ):
            after_import(module, functools.partial(_unless_removed, probe, watch))

    def remove(self) -> None:
        for probe in self._probes:
            probe.remove()
        runs.from_hooks.before_end = None


def _unless_removed(probe: Probe, watch: Callable[[ModuleType], None], module: ModuleType) -> None:
    if probe.on:
        watch(module)


class _CompileGuard(Probe):
    """For a release in which Dynamo can't be told to skip our hooks: removes them before anything is compiled."""

    name = "watching torch.compile"

    def __init__(self, remove_hooks: Callable[[], None]) -> None:
        super().__init__()
        self._remove_hooks = remove_hooks

    def install(self) -> None:
        self.surround(torch, "compile", self._compiling)

    def _compiling(self, _: Arguments) -> contextlib.nullcontext[None]:
        features.is_available(features.COMPILED_SCRIPTS)  # for its warning
        self._remove_hooks()
        if runs.is_inferred():  # with no further steps it would look stalled
            runs.finish(wait=False)
        return contextlib.nullcontext()
