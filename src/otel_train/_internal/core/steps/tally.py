"""Adds up finished work, in order, as its numbers arrive from the device."""

from __future__ import annotations

import math
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from otel_train._internal.core.facts import UNCOUNTABLE, Call, Share
from otel_train._internal.core.figures.curves import Curves
from otel_train._internal.core.figures.rates import Totals
from otel_train._internal.core.figures.scalars import Scalars
from otel_train._internal.core.health.detectors import Detector
from otel_train._internal.core.health.numerics import Numerics
from otel_train._internal.core.intervals import AnyInterval, Block, Checkpoint, Epoch, Step
from otel_train._internal.core.learning.watch import LearningWatch
from otel_train._internal.core.pending import Pending, Value, is_ready, value_of
from otel_train._internal.core.plan.fits import TRAINER
from otel_train._internal.core.speed.step_samples import StepSamples
from otel_train._internal.core.steps.device_time import DeviceTimeline
from otel_train._internal.core.steps.trained import Trained
from otel_train._internal.schema.curve_names import GRADIENT_NORM, LEARNING_RATE, LOSS, loss_of_optimizer
from otel_train._internal.schema.settings import Settings
from otel_train._internal.schema.thresholds import SLOW_STEP_FACTOR, SLOW_STEP_MIN_SECONDS, WARM_UP_STEPS

_MAX_WAITING = 8192
_STEPS_TO_MISS_A_LOSS = 3


class Logged(NamedTuple):
    name: str
    value: Value
    reduction: str | None
    curve: str
    steps: int  # since the run began
    at: float


class Watched(NamedTuple):
    name: str
    value: Value
    step_number: int
    at: float


class LateLoss(NamedTuple):
    """A loss that was logged after its step was closed."""

    value: Value
    step: Step


_Value = (Logged, Watched, LateLoss)


class Tally:
    def __init__(
        self, settings: Settings, trained: Trained, device: DeviceTimeline, numerics: Numerics, mistakes: Detector
    ) -> None:
        self.settings = settings
        # None closes the open reductions.
        self.waiting: deque[AnyInterval | Logged | Watched | LateLoss | None] = deque()
        self.finished: list[AnyInterval] = []
        self.steady: list[float] = []  # the durations of finished steps that are not in that list
        self.totals = Totals()
        self.curves, self.step_samples = Curves(), StepSamples()
        self.scalars = Scalars(self.curves)
        self.learning, self.mistakes = LearningWatch(self.curves), mistakes
        self.learning.is_a_stage = lambda: trained.layout.stages is not None
        self.loss: float | None = None
        self.typical_duration = 0.0
        self.sources: dict[str, str] = {}
        self.mismatches = 0  # checked steps whose backward pass was not that of the counted calls
        self._matches = self._start_step = self._steps_without_loss = 0
        self._uncountable = self._by_trainer = False
        self._has_several_losses = False
        self.trainers_flops = TRAINER  # what to call their source
        self._trained, self._layout = trained, trained.layout
        self._device = device
        self._numerics = numerics

    @property
    def flops_disproved(self) -> bool:
        """Whether the autograd graph contradicts the FLOP count. A single mismatch loses only that step's FLOPs."""
        return (self._uncountable or self.mismatches > bool(self._matches)) and not self._by_trainer

    @property
    def has_lost_the_loss(self) -> bool:
        """The hooks saw it at first, as in the warm-up before a capture. One that is logged may well come seldom."""
        return self.sources.get("loss") == "backward" and self._steps_without_loss >= _STEPS_TO_MISS_A_LOSS

    def advance(self, give_up: bool = False) -> None:
        """Process the waiting items whose values have arrived. With `give_up`, all: a missing value is unknown."""
        waiting = self.waiting
        while waiting:
            item = waiting[0]
            wait = not give_up and len(waiting) < _MAX_WAITING
            if isinstance(item, Step):
                if not self._step(item, wait):
                    return
                self.finished.append(item)
            elif isinstance(item, _Value):
                if wait and not is_ready(item.value):
                    return
                self._value(item)
            elif item is None:
                self.scalars.reduce()
            else:
                if isinstance(item, Epoch):
                    item.scalars = self.scalars.reduce()
                elif isinstance(item, Checkpoint) and item.operation == "save":
                    self._numerics.saved(item)
                    self.scalars.best_saves.add_save(item.step_number - self._start_step, item)
                self.finished.append(item)
            waiting.popleft()

    def _value(self, item: Logged | Watched | LateLoss) -> None:
        if (value := value_of(item.value)) is None:
            return
        if isinstance(item, Logged):
            self.scalars.add(item.name, item.curve, (item.steps, item.at, value), item.reduction)
        elif isinstance(item, Watched):
            self._numerics.watched_value(item.name, value, item.step_number, item.at)
        else:
            self.loss, self.sources["loss"] = value, "log"
            if item.step.loss is None:
                self.curves.add_loss((self.totals.steps, item.step.end, value))
            if item.step.loss is None and math.isfinite(value):
                self._numerics.finite_loss(item.step, value)
            elif not math.isfinite(value):
                self._numerics.nonfinite_loss(value, item.step, item.step.number, item.step.end)

    def _samples(self, step: Step) -> tuple[Value | None, str]:
        """From the highest source that has them: the script, then its trainer, then the hooks."""
        if step.samples is not None:
            return step.samples, "declared"
        if self.settings.samples_per_step:
            return self.settings.samples_per_step * step.count, "declared"
        fetched, rows = step.batch_samples, step.input_rows
        if not self._layout.sees_batch:
            return None, "loader"
        if step.by_trainer.samples is not None:
            return step.by_trainer.samples, TRAINER
        if fetched is None or isinstance(fetched, Pending):
            # A trainer that counts only tokens may give its model one flat row of them.
            return None if step.by_trainer.tokens is not None else rows, "model_input"
        if step.batch_was_cut and rows is not None and (isinstance(rows, Pending) or rows < fetched):
            return rows, "model_input"
        return fetched, "loader"

    def _tokens(self, step: Step) -> tuple[Value | None, str]:
        if step.declared_tokens is not None:
            return step.declared_tokens, "declared"
        if self.settings.tokens_per_step:
            return self.settings.tokens_per_step * step.count, "declared"
        if not self._layout.sees_batch:
            return None, "embedding_input"
        return (step.tokens, "embedding_input") if step.by_trainer.tokens is None else (step.by_trainer.tokens, TRAINER)

    def sharing(self, figure: str, source: str | None) -> Share:
        """The ranks that all come to the same count of the samples or the tokens, and each report a part of it."""
        layout = self._layout
        if source == "declared" or (source == TRAINER and not layout.is_from_trainer):
            return Share(0, 1)
        return layout.of_rows if figure == "samples" or source == TRAINER else layout.of_tokens

    def _step(self, step: Step, wait: bool) -> bool:
        loss = step.loss if step.reported_loss is None else step.reported_loss
        (samples, samples_source), (tokens, tokens_source) = self._samples(step), self._tokens(step)
        has_tokens = tokens is not None
        rare = step.device_times or step.reported_loss is not None or step.skipped is not None
        rare = rare or step.generated_tokens is not None
        if wait and (rare or isinstance(step.flops, Pending)) and not _has_arrived(step):
            return False
        if isinstance(loss, Pending) or isinstance(samples, Pending) or isinstance(tokens, Pending):
            if wait and not (is_ready(loss) and is_ready(samples) and is_ready(tokens)):
                return False
            loss, samples, tokens = value_of(loss), _amount(samples), _amount(tokens)
        elif tokens != tokens:
            tokens = None
        if self._layout.is_split:
            samples = samples and samples / self.sharing("samples", samples_source).ranks
            tokens = tokens and tokens / self.sharing("tokens", tokens_source).ranks
        if rare or loss is None or not math.isfinite(loss):
            self._numerics.check(step, step.number, step.end)
            self._numerics.skipped_steps += bool(value_of(step.skipped))
        step.loss, step.samples, step.tokens = loss, samples, tokens
        if step.error is not None:
            return True
        if step.device_times:
            self._device.settle(step)

        sources, totals, rollout = self.sources, self.totals, step.seconds["rollout"]
        if rollout and not step.rollout_in_doubt:
            totals.begin_cycle()
        if samples is not None:
            sources["samples"] = samples_source
        else:
            totals.without_samples += 1
        if tokens is not None:
            sources["tokens"] = tokens_source
        elif has_tokens:  # a step with none may be another task's
            totals.without_tokens += 1
        if (generated := step.generated_tokens) is not None and (amount := _amount(generated)) is not None:
            totals.generated_tokens = (totals.generated_tokens or 0.0) + amount / self._layout.of_tokens.ranks
        if loss is not None:
            sources["loss"] = step.loss_source
            self.loss, self._steps_without_loss = loss, 0
            if not step.nonfinite:
                self._numerics.finite_loss(step, loss)
        else:
            self._steps_without_loss += 1
        if isinstance(epoch := step.parent, Epoch):
            epoch.steps += step.count
            if loss is not None:
                epoch.loss_sum += loss
                epoch.losses += 1
        totals.add(step.count, step.duration, samples, tokens, self._flops(step, tokens))
        self._add_to_curves(step, loss)
        if self.step_samples.is_on:
            self.step_samples.add(totals.steps, step)
        self._start_step = step.number - totals.steps
        self.mistakes.run(self.learning.step, step, totals.steps, loss == 0 and self._numerics.has_come_down)

        duration, typical = step.duration, self.typical_duration
        if self.totals.calls <= WARM_UP_STEPS:
            self.typical_duration = max(0.0, duration - step.stalled)
        else:
            if duration > (limit := _slow_above(typical)):
                step.slow, duration = duration - rollout > limit, typical * SLOW_STEP_FACTOR
            self.typical_duration = _smoothed(typical, [duration])
        return True

    def would_count_as(self, like: Step, call: Call, has_norms: bool) -> bool:
        """Whether steps with this call would have the amounts, and the sources, of that one, which was the last."""
        settings, sources = self.settings, self.sources
        declared = settings.samples_per_step or settings.tokens_per_step or settings.flops_per_token
        is_special = declared or settings.flops_per_step or self._layout.is_split or self._has_several_losses
        is_counted = (
            type(call.flops) is float and call.flops == like.flops and not (self.mismatches or self._by_trainer)
        )
        is_usual = like.samples == call.rows and call.rows and like.loss_source == sources.get("loss") == "backward"
        has_plain_norms = has_norms == (like.gradient_norm is not None) and not (has_norms and settings.watch)
        is_sampled = settings.step_spans != "all" and not (self.waiting or like.nonfinite or like.loss is None)
        return bool(is_counted and is_usual and has_plain_norms and is_sampled and not is_special)

    def add_steady(self, like: Step, block: Block) -> int:
        """Takes the steps up to the first that may be slow or a spike. Gives how many those are."""
        samples, durations = value_of(like.samples) or 0, block.durations
        if max(durations) > (limit := _slow_above(min(self.typical_duration, min(durations)))):
            durations = list(takewhile(limit.__ge__, durations))
        work = block.tokens or [samples] * len(durations)
        losses = block.losses[: len(durations)]
        if not (
            steps := self._numerics.steady_losses(like.number + 1, losses, work, block.learning_rates[: len(losses)])
        ):
            return 0
        durations, losses = durations[:steps], losses[:steps]
        for name, values in (
            (LOSS, losses),
            (LEARNING_RATE, block.learning_rates),
            (GRADIENT_NORM, block.gradient_norms),
        ):
            if values:
                self.curves.extend(name, self.totals.steps + 1, block.ends, values[:steps])
        if isinstance(epoch := like.parent, Epoch):
            epoch.steps, epoch.losses, epoch.loss_sum = (
                epoch.steps + steps,
                epoch.losses + steps,
                epoch.loss_sum + sum(losses),
            )
        if self.step_samples.is_on:
            self.step_samples.add_steady(self.totals.steps, block, steps, samples)
        flops = (value_of(like.flops) or 0) * steps or None
        self.totals.add(steps, sum(durations), samples * steps, sum(block.tokens[:steps]), flops)
        self.typical_duration = _smoothed(self.typical_duration, durations)
        self.loss = losses[-1]
        self.steady += durations
        return steps

    def _add_to_curves(self, step: Step, loss: float | None) -> None:
        """A rate or a norm that is still on the device is not waited for: that could hold up the check of a loss."""
        curves, steps, at = self.curves, self.totals.steps, step.end
        if loss is not None:
            curves.add_loss((steps, at, loss))
        if (rate := value_of(step.learning_rate)) is not None:
            curves.add_learning_rate((steps, at, rate))
        if step.gradient_norm is not None and (norm := value_of(step.gradient_norm)) is not None:
            curves.add_gradient_norm((steps, at, norm))
        self._has_several_losses = self._has_several_losses or step.sums_losses
        for index, own in step.own_losses if self._has_several_losses else ():
            if (value := value_of(own)) is not None:
                self.scalars.add(name := loss_of_optimizer(index), name, (steps, at, value), None)

    def _flops(self, step: Step, tokens: float | None) -> float | None:
        settings = self.settings
        if settings.flops_per_step is not None:
            self.sources["flops"] = "flops_per_step"
            return settings.flops_per_step * step.count
        if settings.flops_per_token is not None:
            self.sources["flops"] = "transformer_formula" if settings.hardware_factor else "flops_per_token"
            return None if tokens is None else tokens * settings.flops_per_token
        layout, estimate = self._layout, step.by_trainer.flops
        # The hooks can't tell which products the ranks of such a trainer repeat, and each layout must give the same.
        is_countable = not (self._by_trainer or (estimate and layout.is_from_trainer))
        flops = self._counted_flops(step) if is_countable else None
        # Decided at the first step, so that a run's total is never of two kinds.
        if flops is None and estimate and (self._by_trainer or not self.totals.steps):
            self._by_trainer, self.sources["flops"] = True, self.trainers_flops
            if layout.is_from_trainer:
                return estimate / layout.ranks_in_replica
            flops = estimate
        return flops if flops is None or layout.tensor is None else flops / layout.tensor.ranks

    def _counted_flops(self, step: Step) -> float | None:
        flops, found = step.flops, step.found_operations
        if isinstance(flops, Pending) and (flops := value_of(flops)) is None:
            return None
        if found is not None:
            if found != step.graph_operations:
                self.mismatches += 1
                self._uncountable = self._uncountable or found == UNCOUNTABLE
                return None
            self._matches += found > 0
        # A pipeline's stage may have nothing but an embedding.
        if flops is None or not (flops or self._layout.stages) or (self.mismatches and self.flops_disproved):
            return None
        self.sources["flops"] = "counted"
        return flops


def _slow_above(typical: float) -> float:
    return max(typical * SLOW_STEP_FACTOR, typical + SLOW_STEP_MIN_SECONDS)


def _smoothed(typical: float, durations: list[float]) -> float:
    for duration in durations:
        typical += (duration - typical) * 0.05
    return typical


def _has_arrived(step: Step) -> bool:
    return all(map(is_ready, (step.flops, step.loss, step.skipped, step.generated_tokens, *step.device_times)))


def _amount(reading: Value | None) -> float | None:
    value = value_of(reading)
    return value if value is not None and 0 <= value < 2**53 else None
