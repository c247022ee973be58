"""Everything that a report holds, before it is text, HTML or JSON."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_train._internal.core.learning.origins import listed_samples
from otel_train._internal.diagnosis import activity, verdicts
from otel_train._internal.diagnosis.learning.layers import layer_map
from otel_train._internal.records import goodput, provenance, restarts
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.overview import Overview, overview
from otel_train._internal.records.reading import MAX_CORES
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports.learning import Learning
from otel_train._internal.reports.speed import Speed, profile_shows
from otel_train._internal.schema import catalog
from otel_train._internal.schema.curve_names import Mode
from otel_train._internal.schema.record_format import Event
from otel_train._internal.schema.settings import variable
from otel_train._internal.schema.sources import described, estimates, named
from otel_train._internal.util import wording
from otel_train._internal.util.wording import counted, duration, number


class Report:
    def __init__(self, files: RunFiles, metric: str | None = None, mode: Mode | None = None) -> None:
        self.run = RecordedRun(files, max_cores=MAX_CORES)
        index = RunIndex(Path(os.path.abspath(self.run.folder)).parent)
        links = restarts.job_of(files, index.runs)
        self.job_runs = [self.run if link.files.header == files.header else _skimmed(link.files) for link in links]
        self.resumed_at = [link.resumed_at for link in links[1:]]
        if (at := self.job_runs.index(self.run)) and self.resumed_at[at - 1]:
            self.run.resumes = self.job_runs[at - 1], self.resumed_at[at - 1]
        self.learning = Learning(self.run, self.job_runs, metric, mode)
        self._analyse()

    def catch_up(self) -> None:
        self.run.catch_up()
        self.learning.catch_up()
        self._analyse()

    def _analyse(self) -> None:
        self.figures = overview(self.run)
        self.anomalies_by_step = functools.cache(self._anomalies_by_step)  # the page and the terminal both ask
        self.sources, self.withdrawn = provenance.sources(self.run), provenance.withdrawn(self.run)
        (self.verdict, *self.findings), self.checks = verdicts.diagnose(self.run)
        self.missing, self.layers = self.run.missing(), layer_map(self.run)
        self.speed = Speed(self.run)
        self.job = goodput.job(self.job_runs, self.resumed_at) if self.resumed_at else None
        for other in (run for run in self.job_runs if run is not self.run):
            self.missing += [f"run {other.lead.header.run_id}: {each}" for each in other.missing()[:1]]

    def checks_in_words(self) -> list[str]:
        by_outcome: defaultdict[str | None, list[str]] = defaultdict(list)
        for kind, check in self.checks.items():
            if check.status != "found":
                by_outcome[check.reason].append(verdicts.looks_for(kind))
        passed = [f"No sign of: {', '.join(by_outcome.pop(None))}"] if None in by_outcome else []
        return passed + [f"Not checked: {', '.join(kinds)} ({reason})" for reason, kinds in by_outcome.items()]

    def anomalies(self) -> list[dict[str, Any]]:
        found = [
            {"name": event.name, "step": event.step, "rank": rank.number, "seconds": event.time, "text": event.text}
            | {"samples": listed_samples(event.attributes.get(catalog.BATCH_SAMPLES))}
            for rank in self.run.ranks
            for event in rank.anomalies
        ]
        return sorted(found, key=lambda each: (each["step"], each["rank"]))

    def _anomalies_by_step(self) -> list[tuple[float, str]]:
        """Each anomaly's time and text. One that several ranks had at the same step is listed once."""
        first: dict[tuple[str, int], Event] = {}
        counts: Counter[tuple[str, int]] = Counter()
        for event in (event for rank in self.run.ranks for event in rank.anomalies):
            first.setdefault(key := (event.name, event.step), event)
            counts[key] += 1
        return [
            (event.time, event.text + f" (and {counts[key] - 1:,} more at that step)" * (counts[key] > 1))
            for key, event in sorted(first.items(), key=lambda item: item[1].step)
        ]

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
            "anomaly_counts": self.run.anomaly_counts(),
            "anomalies": self.anomalies(),
            "profiles": self.profiles(),
            "hyperparameters": self.run.lead.hyperparameters,
            **self.learning.as_json(),
            "layers": [dataclasses.asdict(each) for each in self.layers.latest()],
            **self.speed.as_json(),
            "job": dataclasses.asdict(self.job) if self.job else None,
        }


def _skimmed(files: RunFiles) -> RecordedRun:
    """Another run of the same job. Only its first rank's history is needed."""
    return RecordedRun(files, skim=files.paths[1:])


def subtitle(figures: Overview) -> str:
    parts = [f"{figures.state} after {duration(figures.elapsed_seconds)}".replace("running after", "running for")]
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
    more = [f"{figures.steps:,} in this run"] * (figures.steps != figures.step)
    more += [f"{amount:,} {unit}" for amount, unit in amounts if amount]
    yield "step", f"{figures.step:,}{of}", (", ".join(more) + doubts.get("planned_steps", "")).removeprefix("; ")
    if figures.loss is not None:
        yield "loss", f"{figures.loss:.4g}", "at the latest step"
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
    hours = f"{number(figures.device_seconds / 3600)} device-hours"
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
    for run in job.runs:
        steps = f"{run.first_step:,} to {run.last_step:,}"
        yield [run.id, run.state, steps, f"{run.repeated_steps:,}", duration(run.elapsed_seconds)]


def job_title(job: goodput.RestartedJob) -> str:
    return f"Part of a restarted job, with a goodput of {wording.share(job.goodput or 0)}"


def job_line(job: goodput.RestartedJob) -> str:
    text = f"{counted(len(job.runs), 'run')} over {duration(job.wall_seconds)}"
    text += "" if job.cost is None else f", which cost {money(job.cost, job.currency)} while they ran"
    if job.projected_seconds is not None and job.projected_seconds > job.wall_seconds:
        text += f"; projected {duration(job.projected_seconds)}"
        text += "" if job.projected_cost is None else f" and {money(job.projected_cost, job.currency)}"
    return text


def _hours(seconds: float) -> str:
    return f"{number(seconds / 3600)} h" + f" ({duration(seconds)})" * (seconds < 3600)
