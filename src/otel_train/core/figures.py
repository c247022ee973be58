"""A run's figures at one moment. Whatever is unknown is None, or left out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from otel_train.core.facts import Devices
from otel_train.core.later import Reading, is_ready, value_of
from otel_train.core.rates import Rates
from otel_train.core.run import Run

PeakTable: TypeAlias = Callable[[str, str], float | None]  # device name, compute type


@dataclass(frozen=True)
class Figures:
    state: str
    elapsed: float
    steps: int
    step_number: int
    epochs: int
    evaluations: int
    saves: int
    samples: int | None
    tokens: int | None
    flops: float | None
    why_no_flops: str | None
    nonfinite_steps: int
    loss: float | None
    gradient_norm: float | None
    learning_rates: dict[tuple[int, int], float]
    scalars: dict[str, float]
    phases: dict[str, float]
    recent: Rates
    overall: Rates
    peak: float | None
    planned_steps: int | None
    remaining_time: float | None
    checkpoint_age: float | None
    checkpoint_size: int | None
    sources: dict[str, str]
    framework: str | None
    devices: Devices | None
    parameters: int | None

    def mfu(self, rates: Rates) -> float | None:
        return rates.flops / self.peak if rates.flops and self.peak else None


class FigureReader:
    """Reads a run's figures, again and again."""

    def __init__(self, run: Run, peak_table: PeakTable) -> None:
        self._run = run
        self._peak_table = peak_table
        self._on_device: dict[object, tuple[Reading | None, float | None]] = {}

    def read(self, now: float) -> Figures:
        run = self._run
        tally, subject, totals, save = run.tally, run.subject, run.tally.totals, run.pauses.last_save
        recent, overall = totals.recent(), totals.overall()
        sources = dict(tally.sources)
        why_no_flops = subject.why_no_flops
        if tally.flops_disproved:
            recent, overall = recent._replace(flops=None), overall._replace(flops=None)
            why_no_flops = why_no_flops or "the backward pass does not match the model calls that were counted"
            sources.pop("flops", None)
        all_flops_known = "flops" in sources and totals.steps_with_flops == totals.steps

        planned = tally.settings.total_steps
        if planned is not None and run.step_number > planned:
            planned = None
        if planned is not None:
            sources["planned_steps"] = "total_steps"

        scalars = dict(tally.scalars.latest)
        rates = {key: self._arrived(key, rate) for key, rate in subject.learning_rates().items()}
        if "learning_rate" in scalars:
            rates[0, 0] = scalars.pop("learning_rate")
        norm = scalars.pop("gradient_norm", self._arrived("gradient_norm", run.gradient_norm))
        return Figures(
            state=run.state,
            elapsed=now - run.start,
            steps=run.steps,
            step_number=run.step_number,
            epochs=run.epochs.count,
            evaluations=run.pauses.evaluations,
            saves=run.pauses.saves,
            samples=round(totals.samples) if "samples" in sources else None,
            tokens=round(totals.tokens) if "tokens" in sources else None,
            flops=totals.flops if all_flops_known else None,
            why_no_flops=why_no_flops,
            nonfinite_steps=tally.nonfinite_steps,
            loss=_finite(tally.loss),
            gradient_norm=_finite(norm),
            learning_rates={key: rate for key, rate in rates.items() if rate is not None and math.isfinite(rate)},
            scalars={name: value for name, value in scalars.items() if math.isfinite(value)},
            phases=run.ledger.totals(),
            recent=recent,
            overall=overall,
            peak=self._peak(),
            planned_steps=planned,
            remaining_time=self._remaining_time(planned, recent),
            checkpoint_age=max(0.0, now - save.end) if save else None,
            checkpoint_size=save.size if save else None,
            sources=sources,
            framework=subject.framework,
            devices=subject.devices,
            parameters=subject.parameters,
        )

    def _arrived(self, key: object, latest: Reading | None) -> float | None:
        """The newest value that has come from the device, where the very latest is always on its way."""
        awaited, value = self._on_device.get(key, (None, None))
        if is_ready(latest):
            awaited, value = None, value_of(latest)
        elif is_ready(awaited):
            awaited, value = latest, value if awaited is None else value_of(awaited)
        self._on_device[key] = awaited, value
        return value

    def _peak(self) -> float | None:
        subject = self._run.subject
        devices, peak = subject.devices, self._run.tally.settings.peak_flops
        if peak is None and devices and devices.name and subject.compute_type:
            peak = self._peak_table(devices.name, subject.compute_type)
        return peak * devices.count if peak and devices else peak

    def _remaining_time(self, planned: int | None, recent: Rates) -> float | None:
        run = self._run
        if planned is None or recent.steps is None or run.state != "running":
            return None
        paused_per_step = run.ledger.paused_between_steps / run.steps
        return (planned - run.step_number) * (1 / recent.steps + paused_per_step)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
