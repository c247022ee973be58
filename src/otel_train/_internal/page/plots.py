"""What the pages' plots show, as the data that `templates/plots.js` draws."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.curves import Curve
from otel_train._internal.records.overview import overview
from otel_train._internal.records.runs import RecordedRun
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
_MAX_POINTS = 120_000  # in the curves of one page
_MAX_COMPARED_VALUES = 12
_MAX_MARKS = 150
_MAX_HEAT_ROWS = 128


class Plot(NamedTuple):
    title: str
    note: str
    size: str  # main, strip, wide or small
    data: dict[str, Any]


class _Axes:
    """Where one run's points lie among the steps, seconds and tokens of its job."""

    def __init__(self, run: RecordedRun, steps: int = 0, seconds: float = 0.0, tokens: float | None = 0.0) -> None:
        self.run, self.steps, self.seconds, self._tokens = run, steps, seconds, tokens
        lead, whole = run.lead, overview(run).tokens
        known = np.isfinite(counts := lead.column("tokens"))
        self._numbers = np.append(lead.start_step, lead.column("step")[known])
        # The ranks' batches are alike enough for one rank's share to stand for the job's.
        self._counts = (
            np.append(0, counts[known]) * whole / lead.latest.tokens if whole and lead.latest.tokens else None
        )

    def tokens_at(self, steps: Array) -> Array | None:
        if self._counts is None or self._tokens is None:
            return None
        return np.asarray(np.interp(steps, self._numbers, self._counts) + self._tokens)

    def of(self, steps: Array, seconds: Array) -> dict[str, Any]:
        tokens = self.tokens_at(steps)
        return {
            "steps": _listed(steps + self.steps, 12),
            "seconds": _listed(seconds + self.seconds, 7),
            "tokens": None if tokens is None else _listed(tokens.round(), 9),
        }

    def trace(self, name: str, curve: Curve, limit: int) -> dict[str, Any]:
        kept = _thinned(curve.values, limit)
        placed = self.of(curve.steps[kept], curve.seconds[kept])
        return {"name": escaped(name), "values": _listed(curve.values[kept], 6), **placed}


def of_report(report: Report) -> list[Plot]:
    with np.errstate(all="ignore"):
        axes = _job_axes(report)
        return [
            *_of_values(report, axes),
            *_of_layers(report),
            *_of_speed(report),
            *_of_ranks(report),
            *_of_job(report, axes),
        ]


def of_comparison(found: Comparison) -> list[Plot]:
    trials = found.trials[:DRAWN_RUNS]
    curves = [trial.values.curves() for trial in trials]
    names = sorted({name for each in curves for name in each}, key=lambda n: (n != found.sweep.metric, in_order(n)))
    names = names[:_MAX_COMPARED_VALUES]
    plots: list[Plot] = []
    limit = _MAX_POINTS // max(1, len(trials) * len(names))
    with np.errstate(all="ignore"):
        axes = [_Axes(trial.run) for trial in trials]
        for name in names:
            traces = [
                axes[at].trace(f"{at + 1}. {trial.figures.name}", curves[at][name], limit) | {"colour": at, "run": at}
                for at, trial in enumerate(trials)
                if name in curves[at]
            ]
            target = found.target if name == found.sweep.metric else None
            note = "" if target is None else "the dashed line is the target"
            plots.append(Plot(name, note, "small" if plots else "main", {"traces": traces, "target": target}))
    return plots


def _job_axes(report: Report) -> list[_Axes]:
    axes = [_Axes(report.job_runs[0])]
    for run, resumed_at in zip(report.job_runs[1:], report.resumed_at, strict=True):
        before, tokens = axes[-1], axes[-1].tokens_at(np.array([resumed_at], dtype=float))
        steps = before.steps + resumed_at if run.lead.start_step == 0 else before.steps  # it numbers them afresh
        seconds = run.lead.started - report.job_runs[0].lead.started
        axes.append(_Axes(run, steps, seconds, None if tokens is None else float(tokens[0])))
    return axes


def _of_values(report: Report, axes: list[_Axes]) -> Iterator[Plot]:
    """Values of one quantity share a plot, as the training and the validation loss do."""
    curves = [report.learning.curves_of(each.run) for each in axes]
    together: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted({name for each in curves for name in each}, key=in_order):
        together[curve_names.quantity(name)].append(name)
    limit = _MAX_POINTS // max(12, sum(map(len, curves)))
    first = [each for each in (curve_names.LOSS, *_UNDER_THE_LOSS) if each in together]
    marks = [mark for each in axes for mark in _marks(report, each)]
    for quantity in dict.fromkeys([*first, *together]):
        names = together[quantity]
        traces = [
            each.trace(name, of_run[name], limit) | {"colour": colour}
            for colour, name in enumerate(names)
            for each, of_run in zip(axes, curves, strict=True)
            if name in of_run
        ]
        is_loss = quantity == curve_names.LOSS
        title = quantity.capitalize() if quantity in first else names[0] if len(names) == 1 else quantity
        size = "main" if is_loss else "strip" if quantity in first else "small"
        yield Plot(title, report.learning.caveat() * is_loss, size, {"traces": traces, "marks": marks * is_loss})


def _marks(report: Report, axes: _Axes) -> Iterator[dict[str, Any]]:
    run, best = axes.run, report.learning.best_checkpoint
    saves = [each for each in run.checkpoints() if each.operation == "save" and not each.error]
    is_first = run is report.job_runs[0]
    marked: dict[str, Iterable[tuple[int, float, str]]] = {
        "checkpoint": [(each.step_number, each.end, each.path or "checkpoint") for each in saves],
        "best": [(s.step_number, s.end, f"best: {best.path}") for s in saves if best and s.step_number == best.step][
            :1
        ],
        "anomaly": ((each.step, each.time, each.text) for rank in run.ranks for each in rank.anomalies),
        "restart": [] if is_first else [(run.lead.start_step, 0.0, f"restarted as {run.lead.header.run_id}")],
    }
    width = max(run.elapsed, 1e-3) / _MAX_MARKS  # closer ones would be drawn on top of each other
    for kind, found in marked.items():
        apart: dict[int, tuple[int, float, str]] = {}
        for each in found:
            apart.setdefault(round(each[1] / width), each)
        if apart:
            steps, seconds, texts = zip(*sorted(apart.values()), strict=True)
            placed = axes.of(np.array(steps, dtype=float), np.array(seconds, dtype=float))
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
            grid = {
                "names": list(map(escaped, layers.names)),
                "steps": layers.steps,
                "values": [_listed(row, 4) for row in values],
            }
            note = "a column for each sampled step; the colours are on a log scale"
            yield Plot(f"{title} by layer", note, "wide", {"traces": [], "layers": grid, "byTime": True})


def _of_speed(report: Report) -> Iterator[Plot]:
    series, figures = Series(report.run), report.figures
    unit = next((unit for unit, rate in rates_of(figures).items() if rate), "steps")
    lines: list[tuple[str, str, Timeline, float]] = [("Throughput", f"{unit} a second", series.throughput(unit), 1)]
    if figures.mfu is None:
        lines.append(("Compute", "FLOP/s; MFU needs the device's peak", series.throughput("flops"), 1))
    else:
        lines.append(("MFU", "% of the dense peak", series.mfu(), 100))
    lines += [(title, note, line, scale) for line, (title, note, scale) in zip(series.gpus(), _GPU_PLOTS, strict=False)]
    for title, note, line, scale in lines:
        if np.isfinite(line.values).any():
            trace = {"name": title, "seconds": _listed(line.seconds, 7), "values": _listed(line.values * scale, 5)}
            yield Plot(title, note, "small", {"traces": [trace | {"colour": 0}], "byTime": True, "fromZero": True})


def _of_ranks(report: Report) -> Iterator[Plot]:
    series, numbers = Series(report.run), [rank.number for rank in report.run.ranks]
    if len(numbers) < 2 or not np.isfinite(values := np.maximum(series.outside_backward(), 0) * 1000).any():
        return
    together = math.ceil(len(numbers) / _MAX_HEAT_ROWS)
    values = np.fmax.reduceat(values, range(0, len(numbers), together))
    heat = {
        "seconds": _listed(series.edges, 7),
        "ranks": [f"rank {number}" for number in numbers[::together]],
        "values": [_listed(row, 4) for row in values],
        "top": _listed(np.array([max(np.nanpercentile(values, 99.5), 2 * np.nanmedian(values), 1e-6)]), 4)[0],
    }
    note = "ms a step, leaving out the backward pass, in which ranks wait for each other"
    note += f"; each row is the slowest of {together}" * (together > 1)
    yield Plot("Ranks", note, "wide", {"traces": [], "heat": heat, "byTime": True})


def _of_job(report: Report, axes: list[_Axes]) -> Iterator[Plot]:
    if report.job:
        traces = [
            {
                "name": "step",
                "colour": 0,
                "seconds": _listed(np.append(0, each.run.lead.column("time")) + each.seconds, 7),
                "values": _listed(np.append(each.run.lead.start_step, each.run.lead.column("step")) + each.steps, 12),
            }
            for each in axes
        ]
        yield Plot("The whole job", "step number over wall time", "wide", {"traces": traces, "byTime": True})


def _thinned(values: Array, limit: int) -> list[int] | slice:
    """The places of each stretch's extremes, and of the first and last value. A gap counts as the highest."""
    if len(values) <= limit:
        return slice(None)
    edges = np.linspace(0, len(values), max(2, limit // 2)).astype(int).tolist()
    stretches = [(start, np.nan_to_num(values[start:end], nan=np.inf)) for start, end in itertools.pairwise(edges)]
    extremes = (start + int(place) for start, each in stretches for place in (each.argmin(), each.argmax()))
    return sorted({0, *extremes, len(values) - 1})


def _listed(values: Array, digits: int) -> list[float | None]:
    rounded = (float(f"{each:.{digits}g}") if abs(each) < 1e100 else None for each in values.tolist())
    return [int(each) if each is not None and each.is_integer() and abs(each) < 2**53 else each for each in rounded]
