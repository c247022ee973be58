"""Everything that `compare` shows, before it is text, HTML or JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_train._internal.diagnosis.differences import main_difference
from otel_train._internal.diagnosis.learning.parting import Parting, parting
from otel_train._internal.records.arithmetic import ratio, total
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.overview import Overview
from otel_train._internal.reports import tables
from otel_train._internal.reports.contents import money, rates_of
from otel_train._internal.reports.filters import setting_in_words
from otel_train._internal.reports.sweeps import Sweep
from otel_train._internal.reports.text import escaped
from otel_train._internal.reports.trials import Trial
from otel_train._internal.schema.curve_names import LOSS
from otel_train._internal.util.wording import duration, number, share, value_in_words


class Reached(NamedTuple):
    step: int
    seconds: float
    cost: float | None


class Comparison:
    """Each run is set against the first."""

    def __init__(self, sweep: Sweep, jobs: Mapping[Trial, Job], target: float | None, total_steps: int | None) -> None:
        self.sweep, self.trials, self.jobs = sweep, sweep.trials, [jobs[trial] for trial in sweep.trials]
        for trial in self.trials if total_steps is not None else ():
            trial.figures = _projected_to(trial.figures, total_steps or 0)
        self.runs, labels = [trial.figures for trial in self.trials], sweep.labels()
        self.labels = [labels[trial] for trial in self.trials]
        self.keys = list(map(_key_in_a_link, self.jobs))
        self.unit, self.slowdowns = _slowdowns(self.runs)
        paired = zip(self.jobs, self.slowdowns, strict=True)
        self.differences = [main_difference(job.run, self.jobs[0].run, slowdown) for job, slowdown in paired]
        self.partings = _partings(self.jobs)
        self.target = sweep.usual_target() if target is None else target
        self.reached = list(map(self._reached, self.jobs))

    def _reached(self, job: Job) -> Reached | None:
        """The first value that is as good. Absent without the job's beginning, whose time it would lack."""
        sweep, target = self.sweep, self.target
        if target is None or not _has_beginning(job) or not (curve := job.curve(sweep.metric)):
            return None
        curve, sign = curve.smoothed() if sweep.is_smoothed else curve, 1 if sweep.mode == "min" else -1
        if not (places := np.flatnonzero(curve.values * sign <= target * sign + 1e-8 * abs(target))).size:
            return None
        seconds = float(curve.seconds[places[0]])
        return Reached(int(curve.steps[places[0]]), seconds, job.cost_until(seconds))

    def as_data(self) -> list[dict[str, Any]]:
        return [
            self.sweep.as_data(trial)
            | {
                "slowdown": slowdown,
                "slowdown_phase": difference and difference.phase,
                "target": self.target,
                **dict(zip(("target_step", "target_seconds", "target_cost"), reached or [None] * 3, strict=True)),
                **dataclasses.asdict(parted),
            }
            for trial, slowdown, difference, reached, parted in zip(
                self.trials, self.slowdowns, self.differences, self.reached, self.partings, strict=True
            )
        ]

    def notes(self) -> list[str]:
        missing = (
            f"{run.id}: {each}" for run, job in zip(self.runs, self.jobs, strict=True) for each in job.run.missing()
        )
        return [*missing, *self.sweep.notes]

    def settings(self) -> dict[str, list[str]]:
        """By label, a cell for each run."""
        runs = [self.sweep.settings[trial] for trial in self.trials]
        return {name: [setting_in_words(each.get(name)) for each in runs] for name in self.sweep.differing}

    def outcomes(self) -> dict[str, list[str]]:
        sweep, scores = self.sweep, [self.sweep.scores[trial] for trial in self.trials]
        cells = {"verdict": list(map(tables.verdict, self.trials))}
        cells[f"best {sweep.score_name}" if sweep.is_curve else sweep.metric] = [tables.score(s.best) for s in scores]
        if sweep.is_curve:
            cells[f"last {sweep.score_name}"] = [tables.score(each.last) for each in scores]
        if self.target is not None:
            goal, paired = f"to reach {value_in_words(self.target)}", list(zip(self.runs, self.reached, strict=True))
            cells[f"time {goal}"] = [self._time_to_reach(at) for at in range(len(self.trials))]
            cells[f"cost {goal}"] = [money(each.cost, run.currency) if each else "" for run, each in paired]
        return {label: row for label, row in cells.items() if any(row)}

    def likeness(self) -> dict[str, list[str]]:
        answers = {True: "same", False: "different", None: ""}
        cells = {
            "first weights": [answers[each.same_initial_weights] for each in self.partings],
            "data": [_data_in_words(each) for each in self.partings],
            "losses": [_losses_in_words(each) for each in self.partings],
        }
        return {f"{label}, against the first": row for label, row in cells.items() if any(row)}

    def speeds(self) -> dict[str, list[str]]:
        known = tables.known
        of_a_run: dict[str, Callable[[Overview], str]] = {
            "id": lambda run: run.id,
            "state": lambda run: run.state,
            "device": lambda run: f"{run.devices:,} x {run.device or 'unknown'}",
            "ranks": tables.ranks,
            "steps": lambda run: f"{run.step:,}",
            "time": lambda run: duration(run.elapsed_seconds),
            "cost": lambda run: money(run.cost, run.currency),
            "step time, median": lambda run: tables.step_time(run, "p50"),
            "step time, p99": lambda run: tables.step_time(run, "p99"),
            "steps/s": lambda run: known(number, run.steps_per_second),
            "samples/s": lambda run: known(number, run.samples_per_second),
            "tokens/s": lambda run: known(number, run.tokens_per_second),
            "MFU": lambda run: tables.percent(run.mfu),
            "price for an hour": lambda run: money(run.price_per_hour, run.currency),
            "projected to step": lambda run: known("{:,}".format, run.planned_steps),
            "projected time": lambda run: known(duration, run.projected_seconds),
            "projected cost": lambda run: money(run.projected_cost, run.currency),
        }
        cells = {label: list(map(cell, self.runs)) for label, cell in of_a_run.items()}
        cells["attempts"] = list(map(tables.attempts, self.trials))
        cells[f"time for the same {self.unit}"] = ["", *(known("{:+.1%}".format, s) for s in self.slowdowns[1:])]
        cells["the difference is in"] = [
            ", ".join(f"{phase} {share(part)}" for phase, part in each.shares.items()) if each else ""
            for each in self.differences
        ]
        return {label: row for label, row in cells.items() if any(row)}

    def _time_to_reach(self, at: int) -> str:
        trial, reached = self.trials[at], self.reached[at]
        if reached is not None:
            return f"{duration(reached.seconds)}, step {reached.step:,}"
        return "not reached" * (_has_beginning(self.jobs[at]) and self.sweep.scores[trial].best is not None)


def _key_in_a_link(job: Job) -> str:
    first = job.attempts[0].run.lead.header
    return f"{escaped(first.run_id[:16])}-{first.started:.0f}"


def _has_beginning(job: Job) -> bool:
    return not job.attempts[0].run.lead.start_step


def _partings(jobs: list[Job]) -> list[Parting]:
    losses = [job.curve(LOSS) for job in jobs]
    return [Parting(), *(parting(jobs[at], jobs[0], losses[at], losses[0]) for at in range(1, len(jobs)))]


def _data_in_words(parted: Parting) -> str:
    if parted.data_differs_by_step is not None:
        return f"different by step {parted.data_differs_by_step:,}"
    return "same in the sampled steps" * bool(parted.same_data)


def _losses_in_words(parted: Parting) -> str:
    if parted.first_different_step is not None:
        return f"differ from step {parted.first_different_step:,}"
    equal = [f"same up to step {parted.last_equal_step:,}"] if parted.last_equal_step is not None else []
    differ = [f"differ by step {parted.losses_differ_by_step:,}"] if parted.losses_differ_by_step is not None else []
    return ", ".join(equal + differ)


def _projected_to(run: Overview, total_steps: int) -> Overview:
    """Projects time and cost to that step at the throughput so far, with no further evaluations or checkpoints."""
    remaining = ratio(total_steps - run.step, run.steps_per_second) if total_steps >= run.step else None
    more_cost = None if remaining is None else (run.price_per_hour or 0) * remaining / 3600
    return dataclasses.replace(
        run,
        planned_steps=total_steps,
        remaining_seconds=remaining,
        projected_seconds=total([run.elapsed_seconds, remaining]),
        projected_cost=total([run.cost, more_cost]),
    )


def _slowdowns(runs: Sequence[Overview]) -> tuple[str, list[float | None]]:
    """How much longer than the first each takes for the same work, in the best unit that all of them have."""
    rates = [rates_of(run) for run in runs]
    unit = next((unit for unit in rates[0] if all(each[unit] for each in rates)), "steps")
    # A run with a rank missing has too low a total.
    known = [
        each[unit] if unit == "steps" or run.ranks == run.world_size else None
        for run, each in zip(runs, rates, strict=True)
    ]
    factors = [ratio(known[0], rate) for rate in known]
    return unit, [None if factor is None else factor - 1 for factor in factors]
