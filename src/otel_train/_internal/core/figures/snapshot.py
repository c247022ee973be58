"""A run's figures at one moment. Whatever is unknown is None, or left out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from otel_train._internal.core.facts import (
    MAX_HYPERPARAMETERS,
    Attribute,
    Devices,
    Memory,
    MemoryParts,
    Parameter,
    Role,
    Stages,
    WaitedIn,
)
from otel_train._internal.core.figures.curves import Extremes
from otel_train._internal.core.figures.mfu import IMPOSSIBLE, is_impossible, mfu
from otel_train._internal.core.figures.rates import Rates
from otel_train._internal.core.figures.recent_work import RecentWork, Work
from otel_train._internal.core.health.anomalies import KINDS, Anomaly
from otel_train._internal.core.health.course import Rise
from otel_train._internal.core.learning.ledger import Mistake
from otel_train._internal.core.pending import Value, is_ready, value_of
from otel_train._internal.core.plan.forecast import Forecast, forecast
from otel_train._internal.core.run import Run
from otel_train._internal.core.saves.worth import BestSave
from otel_train._internal.core.speed.lines import Stretch
from otel_train._internal.core.speed.watch import Cause
from otel_train._internal.core.stalls.progress import Progress
from otel_train._internal.core.stalls.watchdog import Standstill
from otel_train._internal.schema.record_format import Restored
from otel_train._internal.schema.sources import PREFETCH_WAIT, estimates

PeakTable: TypeAlias = Callable[[str, str], float | None]  # device name, compute type
_PREFETCHED = "another thread reads a DataLoader; a wait for it counts as other, unless step_iterator times it"
_DISPROVED = "the backward pass does not match the model calls that were counted"


@dataclass(slots=True)
class Health:
    nonfinite_steps: int | None
    first_nonfinite_step: int | None
    nonfinite_values: dict[str, int]
    rise: Rise | None
    skipped_steps: int | None
    stalled: bool
    inert_steps: dict[str, int]
    mistakes: list[Mistake]
    checked: list[str]  # the kinds of mistake whose checks have had something to look at
    idle_time: float
    standstill: Standstill | None
    groups: tuple[Progress, ...]
    stall_threshold: float | None
    first_anomalies: tuple[Anomaly, ...]  # of each kind
    anomaly_counts: dict[type[Anomaly], int | None]  # None for a kind that cannot be detected in this run
    unmatched_patterns: list[str]  # of the setting `watch`
    logged_names: list[str]  # the names that the patterns were matched against


@dataclass(slots=True)
class Speed:
    sampled: Stretch
    causes: list[Cause]
    recompilations: dict[str, int] | None  # None where compilation would not be seen
    peer_waits: dict[WaitedIn, float]
    memory_parts: MemoryParts | None
    micro_batches: int | None


@dataclass(slots=True)
class Figures:
    state: str
    error: str | None
    stop_reason: str | None
    exited_in_loop: bool
    elapsed: float
    steps: int
    step_number: int
    steps_at_once: int
    epochs: int
    evaluations: int
    saves: int
    samples: int | None
    tokens: int | None
    generated_tokens: int | None
    environment_steps: int | None
    flops: float | None
    why_no_flops: str | None
    health: Health
    speed: Speed
    loss: float | None
    loss_scale: float | None
    gradient_norm: float | None
    learning_rates: dict[tuple[int, int], float]
    scalars: dict[str, float]
    phases: dict[str, float]
    peer_wait: float | None
    current_peer_wait: float | None
    point_to_point: bool
    work: Work | None
    wait_free: tuple[str, ...]
    recent: Rates
    overall: Rates
    peak: float | None
    planned_steps: int | None
    remaining_time: float | None  # of a run that ended early, what was left
    epoch_remaining_time: float | None
    time_to_limit: float | None
    device_count: int
    price_per_hour: float | None
    currency: str
    hardware_factor: float | None
    memory: Memory | None
    checkpoint_age: float | None
    checkpoint_size: int | None
    checkpoint_step: int | None
    sources: dict[str, str]
    withdrawn: dict[str, str]  # for each figure that failed a check, the reason
    role: Role | None
    stages: Stages | None
    framework: str | None
    devices: Devices | None
    parameters: Parameter | None
    hyperparameters: dict[str, Attribute]
    options: Mapping[str, Attribute]
    start_step: int
    extremes: dict[str, Extremes]
    best_saves: dict[str, BestSave]
    skipped_checks: Collection[str]
    restored: Restored | None
    epoch_steps: int | None  # of a pass over the whole loader

    def configuration(self) -> dict[str, Attribute]:
        """The hyperparameters, and then the options of other names."""
        return {**self.hyperparameters, **self.options} | self.hyperparameters

    def mfu(self, rates: Rates) -> float | None:
        return None if "mfu" in self.withdrawn else mfu(rates.flops or None, self.peak)

    def hfu(self, rates: Rates) -> float | None:
        share, factor = self.mfu(rates), self.hardware_factor or 1.0
        return share * factor if share is not None and factor > 1 and share * factor <= 1 else None

    @property
    def device_time(self) -> float:
        return self.elapsed * self.device_count

    @property
    def projected_device_time(self) -> float | None:
        if self.remaining_time is None:
            return None
        finished = self.state != "running" and (self.planned_steps == self.step_number or self.stop_reason)
        return (self.elapsed + (0.0 if finished else self.remaining_time)) * self.device_count

    def cost(self, device_time: float | None) -> float | None:
        return None if self.price_per_hour is None or device_time is None else device_time / 3600 * self.price_per_hour


class FigureReader:
    """Takes snapshots of a run."""

    def __init__(self, run: Run, peak_table: PeakTable, rank: int = 0) -> None:
        self._rank = rank
        self._planned_steps: int | None = None  # the latest that were given out
        self._work = RecentWork(run.phase_times.windows)
        self._device_count = 1
        self._run = run
        self._peak_table = peak_table
        self._on_device: dict[object, tuple[Value | None, float | None]] = {}

    def read(self, now: float, time_to_limit: float | None = None) -> Figures:
        run = self._run
        tally, trained, totals, save = run.tally, run.trained, run.tally.totals, run.pauses.last_save
        recent, overall = totals.recent(run.first_step_counts), totals.overall(run.first_step_counts)
        sources = dict(tally.sources)
        if sources.get("loss") == "backward":
            sources["loss"] = trained.loss_source
        why_no_flops, peak = trained.why_no_flops, self._peak()
        withdrawn: dict[str, str] = {}
        for figure, lacking in ("samples", totals.without_samples), ("tokens", totals.without_tokens):
            if lacking and sources.get(figure, "declared") != "declared":
                withdrawn[figure] = "some steps' could not be counted"
        if tally.has_lost_the_loss:
            withdrawn["loss"] = "the latest steps had no backward pass that could be seen"
        if run.steps.prefetched:
            withdrawn[PREFETCH_WAIT] = _PREFETCHED
        if tally.flops_disproved:
            withdrawn["flops"] = _DISPROVED
            recent, overall = recent._replace(flops=None), overall._replace(flops=None)
            sources.pop("flops", None)
        if tally.mismatches:
            why_no_flops = why_no_flops or _DISPROVED
        if is_impossible(recent.flops, peak) or is_impossible(overall.flops, peak):
            withdrawn["mfu"] = IMPOSSIBLE
        all_flops_known = "flops" in sources and totals.steps_with_flops == totals.steps

        plan, remaining_time, epoch_remaining_time = (
            run.detectors.forecast.run(self._forecast, now, withdrawn) or Forecast()
        )
        health = self._health(now)
        withdrawn |= run.detectors.failures()
        if plan is not None:
            sources["planned_steps"] = plan.source
        waits, watchdog = run.peer_waits, run.watchdog
        waited = 0.0 if waits.since is None else max(0.0, now - waits.since)
        held_up = watchdog.stall is not None or watchdog.left_loop or waited > watchdog.step_threshold
        if run.state == "running" and held_up:
            recent, remaining_time, epoch_remaining_time = Rates(), None, None  # the last steps say nothing of now
        if run.steps.start_step and run.steps.start_source:
            sources["start_step"] = run.steps.start_source
        self._device_count = max(self._device_count, trained.devices.count if trained.devices else 1)

        scalars = dict(tally.scalars.latest)
        rates = {key: self._arrived(key, rate) for key, rate in trained.learning_rates().items()}
        logged = {name: scalars.pop(name) for name in run.named_by_script & scalars.keys()}
        if "learning_rate" in logged:
            rates[0, 0] = logged["learning_rate"]
        norm = logged.get("gradient_norm", self._arrived("gradient_norm", run.gradient_norm))
        norm = norm if run.learning.script_has_norm else run.learning.gradient_norm
        return Figures(
            state=run.state,
            error=run.error,
            stop_reason=run.fits.stop_reason,
            exited_in_loop=run.exited_in_loop,
            elapsed=now - run.start,
            steps=run.steps.count,
            step_number=run.steps.number,
            steps_at_once=run.steps.at_once,
            epochs=run.epochs.count,
            evaluations=run.pauses.evaluations,
            saves=run.pauses.saves,
            samples=self._whole("samples", totals.samples) if "samples" in sources.keys() - withdrawn else None,
            tokens=self._whole("tokens", totals.tokens) if "tokens" in sources.keys() - withdrawn else None,
            generated_tokens=None
            if totals.generated_tokens is None
            else self._whole("generated", totals.generated_tokens),
            environment_steps=totals.environment_steps,
            flops=totals.flops if all_flops_known else None,
            why_no_flops=why_no_flops,
            health=health,
            speed=self._speed(),
            loss=None if "loss" in withdrawn else _finite(tally.loss),
            loss_scale=_finite(self._arrived("loss_scale", run.loss_scale)),
            gradient_norm=_finite(norm),
            learning_rates={key: rate for key, rate in rates.items() if rate is not None and math.isfinite(rate)},
            scalars={name: value for name, value in scalars.items() if math.isfinite(value)},
            phases=run.phase_times.totals(),
            peer_wait=run.peer_wait,
            current_peer_wait=None if waits.latest.waiting is None else waited,
            point_to_point=waits.point_to_point,
            work=self._work.read(now) if run.state == "running" else None,
            wait_free=run.phase_times.windows.wait_free or (),
            recent=recent,
            overall=overall,
            peak=peak,
            planned_steps=plan.last_step if plan else None,
            remaining_time=remaining_time,
            epoch_remaining_time=epoch_remaining_time,
            time_to_limit=time_to_limit,
            device_count=self._device_count,
            price_per_hour=tally.settings.price_per_hour,
            currency=tally.settings.currency,
            hardware_factor=tally.settings.hardware_factor,
            memory=trained.memory,
            checkpoint_age=max(0.0, now - save.end) if save else None,
            checkpoint_size=save.size if save else None,
            checkpoint_step=save.step_number if save else None,
            sources=sources,
            withdrawn=withdrawn,
            role=trained.layout.role(self._rank),
            stages=trained.layout.stages,
            framework=run.fits.trainer.framework if run.fits.trainer else trained.framework,
            devices=trained.devices,
            parameters=trained.parameters,
            hyperparameters=dict(itertools.islice(trained.hyperparameters.items(), MAX_HYPERPARAMETERS)),
            options=run.script.options,
            start_step=run.steps.start_step or 0,
            extremes=tally.curves.extremes(),
            best_saves=tally.scalars.best_saves.by_score(),
            skipped_checks=run.learning.ledger.skipped,
            restored=run.learning.restored,
            epoch_steps=run.epochs.loader_steps(),
        )

    def _forecast(self, now: float, withdrawn: dict[str, str]) -> Forecast:
        run = self._run
        ahead, step = forecast(run, now), run.steps.number
        ran_to_its_end = run.state == "completed" and not run.exited_in_loop
        if (plan := ahead.plan) is None:
            if step > (run.tally.settings.total_steps or self._planned_steps or step):
                withdrawn["planned_steps"] = "the run went past them"
        elif ran_to_its_end and step < plan.last_step and estimates({"planned_steps": plan.source}):
            withdrawn["planned_steps"] = "the run completed before them"
            return Forecast()
        else:
            self._planned_steps = plan.last_step
        return ahead

    def _speed(self) -> Speed:
        run, watch = self._run, self._run.speed
        if run.trained.accelerated:  # the device's clock times no other wait
            waits = {} if run.peer_wait is None else {WaitedIn("all_reduce"): run.peer_wait}
        else:
            waits = dict(run.peer_waits.by_kind) if run.peer_waits.are_timed else {}
        recompilations = watch.recompilations() if watch.sees_compilation else None
        return Speed(
            watch.lines.total, watch.standing, recompilations, waits, watch.memory_parts, run.steps.micro_batches
        )

    def _health(self, now: float) -> Health:
        run = self._run
        numerics, watchdog, counts = run.numerics, run.watchdog, run.anomalies.counts
        has_loss, detectors = "loss" in run.tally.sources, run.detectors
        failed = detectors.failures()
        detected = {kind: (has_loss or not kind.needs_loss) and kind.detector not in failed for kind in KINDS}
        return Health(
            nonfinite_steps=None if detectors.nonfinite.failure else numerics.nonfinite_steps,
            first_nonfinite_step=numerics.first_nonfinite_step,
            nonfinite_values=dict(numerics.nonfinite_values),
            rise=numerics.rise(),
            skipped_steps=None if run.loss_scale is None else numerics.skipped_steps,
            stalled=watchdog.stall is not None,
            inert_steps=dict(run.steps.inert),
            mistakes=list(run.learning.ledger.standing.values()),
            checked=run.learning.ledger.checked(),
            idle_time=0.0 if detectors.stalls.failure else max(0.0, now - watchdog.last_progress),
            standstill=watchdog.standstill or watchdog.long_pause,
            groups=run.peer_waits.latest.groups,
            stall_threshold=watchdog.threshold,
            first_anomalies=tuple(run.anomalies.first.values()),
            anomaly_counts={kind: counts.get(kind, 0) if is_known else None for kind, is_known in detected.items()},
            unmatched_patterns=numerics.watched.unmatched(),
            logged_names=list(numerics.watched.seen),
        )

    def _arrived(self, key: object, latest: Value | None) -> float | None:
        """The newest value that has reached the host. On a GPU the very latest is always still being copied."""
        awaited, value = self._on_device.get(key, (None, None))
        if is_ready(latest):
            awaited, value = None, value_of(latest)
        elif is_ready(awaited):
            awaited, value = latest, value if awaited is None else value_of(awaited)
        self._on_device[key] = awaited, value
        return value

    def _peak(self) -> float | None:
        trained = self._run.trained
        devices, peak = trained.devices, self._run.tally.settings.peak_flops
        if peak is None and devices and devices.name and trained.compute_type:
            peak = self._peak_table(devices.name, trained.compute_type)
        return peak * devices.count if peak and devices else peak

    def _whole(self, figure: str, amount: float) -> int:
        """Ranks that share their batches round differently, so that their counts add up."""
        share = self._run.tally.sharing(figure, self._run.tally.sources.get(figure))
        return (round(amount * share.ranks) + share.place) // share.ranks


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
