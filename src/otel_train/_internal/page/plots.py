"""Which plots the pages have, each as the data that `scripts/drawing.js` draws."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_train._internal.diagnosis.speed.rank_map import rank_map
from otel_train._internal.page.traces import Detail, Traces, listed
from otel_train._internal.records.job.attempts import Attempt
from otel_train._internal.records.series import Series, Timeline
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report, rates_of
from otel_train._internal.reports.learning import in_order
from otel_train._internal.reports.text import escaped
from otel_train._internal.schema import curve_names

DRAWN_RUNS = 24
_UNDER_THE_LOSS = "learning rate", "gradient norm"
# Title, unit and scale for each of `GPU_FIGURES`.
_GPU_PLOTS = (
    ("GPU utilisation", "%", 100),
    ("GPU memory", "GiB for each GPU", 2**-30),
    ("GPU power", "W for each GPU", 1),
)
_MAX_COMPARED_VALUES = 12
_MAX_MARKS = 150
_MAX_HEAT_ROWS = 128
_LEAST_CONTRAST = 1.3  # the top of the map's scale over a quick rank's time, or noise would look like a straggler


class Plot(NamedTuple):
    title: str
    note: str
    size: str  # main, strip, wide or small
    data: dict[str, Any]


def of_report(report: Report, detail: Detail) -> list[Plot]:
    with np.errstate(all="ignore"):
        of_last_attempt = *_of_layers(report), *_of_speed(report), *_of_ranks(report)
        whose = f"; attempt {report.job.attempts[-1].number}" * (len(report.job.attempts) > 1)
        return [
            *_of_values(report, detail),
            *(each._replace(note=each.note + whose) for each in of_last_attempt),
            *_of_restarts(report),
        ]


def of_comparison(found: Comparison, detail: Detail) -> list[Plot]:
    trials, jobs = found.trials[:DRAWN_RUNS], found.jobs[:DRAWN_RUNS]
    names = sorted(
        {name for each in trials for name in each.scalars}, key=lambda n: (n != found.sweep.metric, in_order(n))
    )
    names = names[:_MAX_COMPARED_VALUES]
    by_name: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with np.errstate(all="ignore"):
        for at, (trial, job) in enumerate(zip(trials, jobs, strict=True)):
            traces = Traces(job, detail, len(trials) * len(names))
            label = f"{at + 1}. {found.labels[at]}" + " (diverged)" * trial.has_diverged
            style = {"colour": at, "run": found.keys[at], "hasDiverged": trial.has_diverged}
            for name, each in traces.of_job(names):
                by_name[name].append(each | {"name": escaped(label), **style})
    plots: list[Plot] = []
    for name, drawn in by_name.items():
        target = found.target if name == found.sweep.metric else None
        note = "" if target is None else "the dashed line is the target"
        plots += [Plot(name, note, "small" if plots else "main", {"traces": drawn, "target": target})] * bool(drawn)
    return plots


def _of_values(report: Report, detail: Detail) -> Iterator[Plot]:
    """Values of one quantity share a plot, as the training and the validation loss do."""
    traces = Traces(report.job, detail, len(report.learning.scalars))
    together: defaultdict[str, defaultdict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for name, each in sorted(traces.of_job(None), key=lambda pair: in_order(pair[0])):
        together[curve_names.quantity(name)][name].append(each)
    first = [each for each in (curve_names.LOSS, *_UNDER_THE_LOSS) if each in together]
    for quantity in dict.fromkeys([*first, *together]):
        named = together[quantity]
        drawn = [
            each | {"name": escaped(name), "colour": colour}
            for colour, name in enumerate(named)
            for each in named[name]
        ]
        title = quantity.capitalize() if quantity in first else next(iter(named)) if len(named) == 1 else quantity
        if quantity == curve_names.LOSS:
            marks = [mark for each in report.job.attempts for mark in _marks(report, each, traces)]
            yield Plot(title, report.learning.origin_of_curves(), "main", {"traces": drawn, "marks": marks})
        else:
            yield Plot(title, "", "strip" if quantity in first else "small", {"traces": drawn})


def _marks(report: Report, attempt: Attempt, traces: Traces) -> Iterator[dict[str, Any]]:
    run, choice = attempt.run, report.learning.choice
    saves = [each for each in run.saves() if not each.error]
    kept = [each for each in saves if each.step_number <= attempt.kept_until]
    best = choice.best if choice.of and choice.of.number == attempt.number else None
    is_restart = attempt is not report.job.attempts[0] and run.step
    marked = {
        "checkpoint": [(each.step_number, each.end, each.path or "checkpoint") for each in saves],
        "judged" if choice.nearest else "best": [
            (s.step_number, s.end, f"best: {best.path}") for s in saves if best and s.step_number == best.step
        ][:1],
        "nearest": [
            (each.step_number, each.end, f"nearest to the best value: {choice.nearest.path}")
            for each in kept
            if choice.nearest and each.step_number == choice.nearest.step
        ][:1],
        "anomaly": [
            (each.step, each.time, each.text + " (thrown away)" * (each.step > attempt.kept_until))
            for rank in run.ranks
            for each in rank.anomalies
        ],
        "restart": [(run.lead.start_step, 1e-3, f"attempt {attempt.number}, run {attempt.figures.id}")]
        * bool(is_restart),
    }
    width = max(report.figures.elapsed_seconds, 1e-3) / _MAX_MARKS  # closer ones would be drawn on top of each other
    for kind, found in marked.items():
        apart: dict[int, tuple[int, float, str]] = {}
        for each in found:
            apart.setdefault(round(each[1] / width), each)
        if apart:
            steps, seconds, texts = zip(*sorted(apart.values()), strict=True)
            placed = traces.placed(np.array(steps, dtype=float), np.array(seconds) + attempt.begins)
            yield {"kind": kind, "texts": [escaped(each)[:120] for each in texts], **placed}


def _of_layers(report: Report) -> Iterator[Plot]:
    layers = report.layers
    tables = {
        "Gradient norm": layers.gradient_norms,
        "Update ratio": layers.update_ratios,
        "Weight norm": layers.weight_norms,
    }
    for title, values in tables.items() if len(layers.names) > 1 else ():
        if np.isfinite(values).any():
            grid = {"names": list(map(escaped, layers.names)), "steps": layers.steps, "values": listed(values, 4)}
            note = "a column for each sampled step; the colours are on a log scale"
            yield Plot(f"{title} by layer", note, "wide", {"traces": [], "layers": grid, "axis": "columns"})


def _of_speed(report: Report) -> Iterator[Plot]:
    series, figures, begins = Series(report.run), report.figures, report.job.attempts[-1].begins
    unit = next((unit for unit, rate in rates_of(figures).items() if rate), "steps")
    lines: list[tuple[str, str, Timeline, float]] = [("Throughput", f"{unit} a second", series.throughput(unit), 1)]
    if figures.mfu is None:
        lines.append(("Compute", "FLOP/s; MFU needs the device's peak", series.throughput("flops"), 1))
    else:
        lines.append(("MFU", "% of the dense peak", series.mfu(), 100))
    lines += [(title, note, line, scale) for line, (title, note, scale) in zip(series.gpus(), _GPU_PLOTS, strict=False)]
    for title, note, line, scale in lines:
        if np.isfinite(line.values).any():
            trace = {
                "name": title,
                "seconds": listed(line.seconds + begins, 7),
                "values": listed(line.values * scale, 5),
            }
            yield Plot(title, note, "small", {"traces": [trace | {"colour": 0}], "axis": "seconds", "fromZero": True})


def _of_ranks(report: Report) -> Iterator[Plot]:
    if len(numbers := [rank.number for rank in report.run.ranks]) < 2:
        return
    straggler = next((each for each in (report.verdict, *report.findings) if each.kind == "straggler"), None)
    found = rank_map(report.run, straggler)
    if not np.isfinite(found.values).any():
        return
    together, quick = math.ceil(len(numbers) / _MAX_HEAT_ROWS), float(np.nanpercentile(found.values, 25))
    values = np.fmax.reduceat(found.values, range(0, len(numbers), together))
    blamed = {at // together for at, number in enumerate(numbers) if straggler and number in straggler.ranks}
    # The scale ends at a usual value of the slowest row, so that a hiccup elsewhere does not make that row pale.
    slowest = np.nanpercentile(values[sorted(blamed)], 75) if blamed else np.nanpercentile(values, 99.5)
    top = np.fmax(slowest, max(quick * (1.02 if blamed else _LEAST_CONTRAST), 1e-6))
    heat = {
        found.axis: listed(found.edges + report.job.attempts[-1].begins * (found.axis == "seconds"), 12),
        "ranks": [f"rank {number}" for number in numbers[::together]],
        "blamed": sorted(blamed),
        "values": listed(values, 4),
        "range": listed(np.array([quick, top]), 4),
        "unit": found.unit,
    }
    note = f"{found.unit} {found.measure}" + f"; each row is the slowest of {together}" * (together > 1)
    yield Plot("Ranks", note, "wide", {"traces": [], "heat": heat, "axis": found.axis})


def _of_restarts(report: Report) -> Iterator[Plot]:
    if report.restarts:
        leads = [each.run.lead for each in report.job.every]
        traces = [
            {
                "name": "step",
                "colour": 0,
                "seconds": listed(np.append(0, lead.column("time")) + lead.started - leads[0].started, 7),
                "values": listed(np.maximum(np.append(0, lead.column("step")), lead.start_step), 12),
            }
            for lead in leads
            if lead.latest.steps
        ]
        note = "step number over wall time, with the downtime"
        yield from [Plot("The whole job", note, "wide", {"traces": traces, "axis": "seconds"})] * bool(traces)
