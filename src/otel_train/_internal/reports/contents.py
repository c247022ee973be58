"""Everything that a report holds, before it is text, HTML or JSON."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from otel_train._internal.core.learning.origins import listed_samples
from otel_train._internal.diagnosis import activity, verdicts
from otel_train._internal.diagnosis.learning.layers import layer_map
from otel_train._internal.records import provenance
from otel_train._internal.records.folders import run_containing
from otel_train._internal.records.job import goodput
from otel_train._internal.records.job.choosing import JobFiles, jobs_of
from otel_train._internal.records.overview import Overview
from otel_train._internal.records.reading import MAX_CORES
from otel_train._internal.reports.learning import Learning, origin
from otel_train._internal.reports.speed import Speed, profile_shows
from otel_train._internal.schema import catalog
from otel_train._internal.schema.curve_names import Mode
from otel_train._internal.schema.record_format import Event
from otel_train._internal.schema.settings import variable
from otel_train._internal.schema.sources import described, estimates, named
from otel_train._internal.util import wording
from otel_train._internal.util.wording import counted, duration, number, value_in_words

ATTEMPT_HEADINGS = "attempt", "run", "state", "verdict", "steps", "thrown away", "time", "cost"


class Report:
    def __init__(self, files: JobFiles, metric: str | None = None, mode: Mode | None = None) -> None:
        self._metric, self._mode = metric, mode
        self._open(files)

    def _open(self, files: JobFiles) -> None:
        self.files, self.job = files, files.opened("whole", MAX_CORES)
        self.run = self.job.run
        others = (each.run for each in self.job.every if each.run is not self.run)
        self._other_verdicts = {run: next(iter(verdicts.in_brief(run)), None) for run in others}
        self._analyse()

    def catch_up(self) -> None:
        had_begun = self.run.step
        self.job.catch_up()
        if self.run.step and not had_begun:  # only the first step shows where it goes on from
            self._open(jobs_of([run_containing(self.run.ranks[0].path)])[0]._replace(only=self.files.only))
        else:
            self._analyse()

    def _analyse(self) -> None:
        job = self.job
        self.figures, self.learning = job.figures, Learning(job, self._metric, self._mode)
        self.anomalies_by_step = functools.cache(self._anomalies_by_step)  # the page and the terminal both ask
        self.sources, self.withdrawn = provenance.sources(self.run), provenance.withdrawn(self.run)
        (self.verdict, *self.findings), self.checks = verdicts.diagnose(self.run)
        self.missing, self.layers = self.run.missing(), layer_map(self.run)
        self.speed = Speed(self.run)
        self.verdicts = [self._other_verdicts.get(each.run, self.verdict) for each in job.every]
        kinds = [each.kind if each else None for each in self.verdicts]
        self.restarts = goodput.goodput(job.every, kinds) if job.every[1:] else None
        for other in self._other_verdicts:
            self.missing += [f"run {other.lead.header.run_id}: {each}" for each in other.missing()[:1]]

    def checks_in_words(self) -> list[str]:
        by_outcome: defaultdict[str | None, list[str]] = defaultdict(list)
        for kind, check in self.checks.items():
            if check.status != "found":
                by_outcome[check.reason].append(verdicts.looks_for(kind))
        where = f" in attempt {len(self.job.attempts):,}" * (len(self.job.attempts) > 1)
        passed = [f"No sign{where} of: {', '.join(by_outcome.pop(None))}"] if None in by_outcome else []
        return passed + [f"Not checked{where}: {', '.join(kinds)} ({reason})" for reason, kinds in by_outcome.items()]

    def anomalies(self) -> list[dict[str, Any]]:
        found = [
            {"name": event.name, "step": event.step, "rank": rank.number, "seconds": attempt.begins + event.time}
            | {"text": event.text, "samples": listed_samples(event.attributes.get(catalog.BATCH_SAMPLES))}
            | origin(self.job, attempt, event.step)
            for attempt in self.job.attempts
            for rank in attempt.run.ranks
            for event in rank.anomalies
        ]
        return sorted(found, key=lambda each: (each.get("attempt", 0), each["step"], each["rank"]))

    def _anomalies_by_step(self) -> list[tuple[float, str]]:
        """Each anomaly's time and text. One that several ranks had at the same step is listed once."""
        found = []
        for attempt in self.job.attempts:
            first: dict[tuple[str, int], Event] = {}
            counts: Counter[tuple[str, int]] = Counter()
            for event in (event for rank in attempt.run.ranks for event in rank.anomalies):
                first.setdefault(key := (event.name, event.step), event)
                counts[key] += 1
            for key, event in sorted(first.items(), key=lambda item: item[1].step):
                text = event.text + f" (and {counts[key] - 1:,} more at that step)" * (counts[key] > 1)
                text += f" (attempt {attempt.number}, thrown away)" * (event.step > attempt.kept_until)
                found.append((attempt.begins + event.time, text))
        return found

    def profiles(self) -> list[dict[str, Any]]:
        """Looks for each trace beside the record, since its recorded path may be on another machine."""
        found = []
        for rank, event in [(each, event) for each in self.run.ranks for event in each.profiles]:
            name = re.search(r"profile-rank\d+-step[\d.]+\.json$", str(event.attributes.get(catalog.PROFILE_PATH)))
            path = self.run.folder / name[0] if name else None
            step, trigger = event.step, event.attributes.get(catalog.PROFILE_TRIGGER)
            here = str(path) if path and os.path.isfile(path) else None
            taken = {"step": step, "rank": rank.number, "trigger": trigger, "text": event.text, "path": here}
            found.append(taken | profile_shows(event.attributes))
        return found

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": dataclasses.asdict(self.verdict),
            "findings": [dataclasses.asdict(each) for each in self.findings],
            "checks": {kind: dataclasses.asdict(check) for kind, check in self.checks.items()},
            "rank_groups": [dataclasses.asdict(group) for group in activity.groups(activity.activities(self.run))],
            "missing": self.missing,
            **dataclasses.asdict(self.figures),
            "sources": self.sources,
            "estimates": estimates(self.sources),
            "withdrawn": self.withdrawn,
            "anomaly_counts": sum((each.run.anomaly_counts() for each in self.job.attempts), Counter()),
            "anomalies": self.anomalies(),
            "profiles": self.profiles(),
            "hyperparameters": self.job.hyperparameters,
            **self.learning.as_json(),
            "layers": [dataclasses.asdict(each) for each in self.layers.latest()],
            **self.speed.as_json(),
            "attempt": None if self.job.only is None else self.job.only + 1,
            "job": self.restarts and dataclasses.asdict(self.restarts),
        }


def subtitle(report: Report) -> str:
    figures, job = report.figures, report.job
    parts = [f"{figures.state} after {duration(figures.elapsed_seconds)}".replace("running after", "running for")]
    parts[0] += f" in {len(job.attempts):,} attempts" * (len(job.attempts) > 1)
    if job.only is not None:
        parts.insert(0, f"attempt {job.only + 1:,} of {len(job.every):,} alone")
    parts += [counted(figures.world_size, "rank")] * (figures.world_size > 1)
    if figures.device:
        parts.append(f"{figures.devices:,} x {figures.device}" if figures.devices > 1 else figures.device)
    return ", ".join([*parts, f"started {figures.started[:16].replace('T', ' ')} UTC"])


def rows(report: Report) -> Iterator[tuple[str, str, str]]:
    """Each known figure's label, its main value, and more about it."""
    figures = report.figures
    doubts = {figure: f"; {described(figure, report.sources)} (an estimate)" for figure in estimates(report.sources)}
    of = "" if figures.planned_steps is None else f" of {figures.planned_steps:,}"
    amounts = (
        (figures.samples, "samples"),
        (figures.tokens, "tokens"),
        (figures.generated_tokens, "generated tokens"),
        (figures.environment_steps, "environment steps"),
    )
    of_all = f" in {len(report.job.attempts):,} attempts" * (len(report.job.attempts) > 1)
    thrown_away = sum(each.thrown_away for each in report.job.attempts)
    more = [f"{figures.steps:,} taken{of_all or ' in this run'}"] * (figures.steps != figures.step)
    more += [f"{thrown_away:,} thrown away"] * bool(thrown_away)
    more += [f"{amount:,} {unit}" for amount, unit in amounts if amount]
    yield "step", f"{figures.step:,}{of}", (", ".join(more) + doubts.get("planned_steps", "")).removeprefix("; ")
    if figures.loss is not None:
        yield (
            "loss",
            value_in_words(figures.loss),
            "at the latest step" + ", as the mean of the ranks" * (figures.ranks > 1),
        )
    if times := figures.step_seconds:
        spread = ", ".join(f"{name} {wording.short_duration(times[name])}" for name in ("p90", "p99", "max"))
        yield "step time", wording.short_duration(times["p50"]), f"median; {spread}"
    if figures.communication_share is not None:
        yield "communication", wording.share(figures.communication_share), "of a step is spent waiting for peers"
    by_unit = {**rates_of(figures), "generated tokens": figures.generated_tokens_per_second}
    if rates := [f"{number(rate)} {unit}/s" for unit, rate in by_unit.items() if rate]:
        yield "throughput", rates[0], ", ".join(rates[1:])
    if figures.flops_per_second:
        rate = wording.flop_rate(figures.flops_per_second)
        doubt = doubts.get("flops", "")
        if figures.mfu is None:
            yield "compute", rate, f"for MFU, set {variable('peak_flops')}{doubt}"
        else:
            yield "MFU", f"{number(figures.mfu * 100)}%", rate + doubt
    if figures.energy_joules:
        watt_hours = figures.energy_joules / 3600
        energy = f"{number(watt_hours)} Wh" if watt_hours < 1000 else f"{number(watt_hours / 1000)} kWh"
        yield "energy", energy, "GPUs only"
    hours = f"{number(figures.device_seconds / 3600)} device-hours{of_all}"
    if figures.cost is None:
        yield "cost", hours, f"for the cost in money, set {variable('price_per_hour')}"
    else:
        yield "cost", money(figures.cost, figures.currency), hours
    if figures.remaining_seconds and figures.projected_seconds is not None:
        cost = "" if figures.projected_cost is None else f"{money(figures.projected_cost, figures.currency)} "
        to_go = duration(figures.remaining_seconds)
        yield "projected", duration(figures.projected_seconds), f"{cost}in all; {to_go} to go"
    for figure, reason in report.withdrawn.items():
        yield "withdrawn", named(figure), reason


def rates_of(figures: Overview) -> dict[str, float | None]:
    """Throughput by unit, the best measure of work first."""
    return {
        "tokens": figures.tokens_per_second,
        "samples": figures.samples_per_second,
        "steps": figures.steps_per_second,
    }


def money(amount: float | None, currency: str | None) -> str:
    return "" if amount is None else wording.money(amount, currency or "")


def phase_times(figures: Overview) -> list[tuple[str, float, float]]:
    """Each phase with its seconds and its share, the largest first."""
    whole = sum(figures.phase_seconds.values())
    return sorted(((name, each, each / whole) for name, each in figures.phase_seconds.items()), key=lambda row: -row[1])


def job_rows(job: goodput.RestartedJob) -> list[tuple[str, str, float, str, str]]:
    """Each use of the wall time: its key, words, share, time and cost."""
    return [
        (key, goodput.USES[key], use.seconds / job.wall_seconds, _hours(use.seconds), money(use.cost, job.currency))
        for key, use in job.time.items()
        if use.seconds > 1e-3
    ]


def attempt_rows(job: goodput.RestartedJob) -> Iterator[list[str]]:
    """Under `ATTEMPT_HEADINGS`."""
    for place, run in enumerate(job.runs, 1):
        steps = f"{run.first_step:,} to {run.last_step:,}" if run.first_step <= run.last_step else "none"
        spent = duration(run.elapsed_seconds), money(run.cost, job.currency)
        yield [f"{place:,}", run.id, run.state, run.verdict or "", steps, f"{run.repeated_steps:,}", *spent]


def job_title(job: goodput.RestartedJob) -> str:
    return f"A restarted job, with a goodput of {wording.share(job.goodput or 0)}"


def job_line(job: goodput.RestartedJob) -> str:
    text = f"{counted(len(job.runs), 'attempt')} over {duration(job.wall_seconds)}"
    text += "" if job.cost is None else f", which cost {money(job.cost, job.currency)} while they ran"
    if job.projected_seconds is not None and job.projected_seconds > job.wall_seconds:
        text += f"; projected {duration(job.projected_seconds)}"
        text += "" if job.projected_cost is None else f" and {money(job.projected_cost, job.currency)}"
    return text


def _hours(seconds: float) -> str:
    return f"{number(seconds / 3600)} h" + f" ({duration(seconds)})" * (seconds < 3600)
