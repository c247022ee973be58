"""Schedules of `torch.distributed.pipelining`. All the micro-batches of one `step` are reported as one batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.distributed.tied_weights import TiedWeights
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.model.parameters import share_in
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, Optimizers
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.core import facts
from otel_train._internal.core.pending import Value, add, divide
from otel_train._internal.hooks.probe import Arguments, Probe
from otel_train._internal.readers.tensors import read
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features
from otel_train._internal.util.own_time import spent


class PipelineProbe(Probe):
    name = "watching pipelines"

    def __init__(
        self,
        optimizers: Optimizers,
        backward: BackwardPass,
        models: ModelProbe,
        supervisor: Supervisor,
        timer: PhaseTimer,
    ) -> None:
        super().__init__()
        self._pass, self._models, self._supervisor, self._timer = backward, models, supervisor, timer
        self._thread: ThreadState | None = None  # that is in a schedule's `step`
        self._loss: Value | None = None
        self._found: int | None = None
        self._took_gradients = False
        self._optimizers = optimizers
        self._tied: TiedWeights | None = None
        self._searched: object = None  # the run whose tied weights have been looked for

    def remove(self) -> None:
        self._stop_search()
        super().remove()

    def _stop_search(self) -> None:
        tied, self._tied = self._tied, None
        if tied is not None:
            tied.remove()

    def install(self) -> None:
        """There is nothing to wrap until the script imports the schedules."""

    def watch(self, schedules: ModuleType) -> None:
        if not features.is_available(features.PIPELINES):
            return
        for kind in schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti:
            self.surround(kind, "step", self._stepping)
        stage, base = schedules._PipelineStageBase, schedules._PipelineSchedule
        self.surround(stage, "forward_one_chunk", lambda _: self._in_phase(False))
        for name in {"backward_one_chunk", "backward_weight_one_chunk"} & vars(stage).keys():
            self.surround(stage, name, self._backward)
        self.replace(base, "_compute_loss", wrapping.followed_by(base._compute_loss, self._add_loss))

    @contextlib.contextmanager
    def _stepping(self, given: Arguments) -> Iterator[None]:
        """The other hooks see only the micro-batches' model calls, and not the one that finds a stage's shapes."""
        schedule, thread = given["self"], local.thread
        if thread.inside:
            yield
            return
        self._stop_search()
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        first, last = any(each.is_first for each in stages), any(each.is_last for each in stages)
        thread.emit.pipeline(
            facts.Stages(share_in(stages[0].group), first, last, schedule._n_microbatches * len(stages))
        )
        self._thread, self._loss, self._found, self._took_gradients = thread, None, None, False
        thread.inside = "other"
        try:
            with self._models.micro_batches():
                yield
        finally:
            self._thread, thread.inside = None, False
        if self._took_gradients:
            if self._searched is not runs.current:
                self._searched, self._tied = runs.current, TiedWeights(self._optimizers, stages[0].group)
                self._tied.install()
            loss = self._loss
            if loss is not None and getattr(schedule, "scale_grads", False):
                loss = divide(loss, schedule._n_microbatches)
            now = self._pass.began = perf_counter()
            thread.emit.backward(now, now, loss, self._found, False)
            if runs.current.raising:
                runs.stop_if_nonfinite(loss)

    @contextlib.contextmanager
    def _backward(self, given: Arguments) -> Iterator[None]:
        if (thread := self._thread) is None or not given["self"].has_backward:
            yield
            return
        start, timer, self._took_gradients = perf_counter(), self._timer, True
        if timer.on:
            timer.mark("backward")
        with self._in_phase("backward"):
            yield
        if timer.on:
            timer.mark("other")
        thread.emit.phase(start, perf_counter(), "backward")

    @contextlib.contextmanager
    def _in_phase(self, inside: object) -> Iterator[None]:
        thread = self._thread or ThreadState()
        thread.inside = inside
        try:
            yield
        finally:
            thread.inside = "other"

    @dynamo.private
    def _add_loss(self, _: Any, loss: Any) -> None:
        if (thread := self._thread) is None or not self.on or not isinstance(loss, torch.Tensor):
            return
        try:
            began, self._loss = perf_counter(), add(self._loss, read(loss))
            if self._supervisor.check(thread, [loss]) == facts.UNCOUNTABLE:
                self._found = facts.UNCOUNTABLE
            spent.seconds += perf_counter() - began
        except Exception as error:
            self.fail(error)
