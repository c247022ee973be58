"""The page's plots, as SVG that follows the page's theme. No text from a record is drawn, so none needs escaping."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from otel_train._internal.cli.contents import Report, rates_of
from otel_train._internal.records.ranks import Array
from otel_train._internal.records.series import Curve, Series

# Placeholder colours, which `_svg` replaces with the page's CSS variables.
_COLOURS = {"soft": "#000001", "rule": "#000002", "accent": "#000003", "bad": "#000004", "good": "#000005"}
_HEAT = LinearSegmentedColormap.from_list("heat", [(0.25, 0.5, 0.9, 0.1), (0.3, 0.5, 0.9, 0.55), (0.95, 0.5, 0.1, 1)])
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.facecolor": "none",
    "axes.edgecolor": _COLOURS["rule"],
    "grid.color": _COLOURS["rule"],
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _COLOURS["soft"]),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.spines.left"], False),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size", "ytick.minor.size"], 0),
}
_WIDE, _NARROW, _HEIGHT = 10.4, 4.9, 2.2
# Title, unit and scale for each of `GPU_FIGURES`.
_GPU_PLOTS = (
    ("GPU utilisation", "%", 100),
    ("GPU memory", "GiB for each GPU", 2**-30),
    ("GPU power", "W for each GPU", 1),
)
_MAX_MARKS = 150
_MAX_HEAT_ROWS = 128


class Plot(NamedTuple):
    title: str
    note: str
    svg: Markup
    wide: bool = False


def plots(report: Report) -> list[Plot]:
    with matplotlib.style.context(["default", _STYLE]), np.errstate(all="ignore"):
        return list(_Painter(report).plots())


class _Painter:
    def __init__(self, report: Report) -> None:
        self._report, self._series, run = report, Series(report.run), report.run
        self._unit, self._seconds = _time_unit(run.elapsed)
        self._span = min(run.lead.latest.startup, run.elapsed / 2), max(run.elapsed, 1e-3)
        self._anomalies = _thinned([event.time for rank in run.ranks for event in rank.anomalies], run.elapsed)
        saves = [each.end for each in run.checkpoints() if each.operation == "save" and not each.error]
        self._saves = _thinned(saves, run.elapsed)

    def plots(self) -> Iterator[Plot]:
        series, figures = self._series, self._report.figures
        rank, loss = series.loss()
        yield from self._line("Loss", f"rank {rank.number}" * (figures.ranks > 1), loss, wide=True)
        unit = next((unit for unit, rate in rates_of(figures).items() if rate), "steps")
        yield from self._line("Throughput", f"{unit} a second", series.throughput(unit))
        if figures.mfu is None:
            yield from self._line("Compute", "FLOP/s; MFU needs the device's peak", series.throughput("flops"))
        else:
            yield from self._line("MFU", "% of the dense peak", series.mfu(), 100)
        for curve, (title, note, scale) in zip(series.gpus(), _GPU_PLOTS, strict=False):
            yield from self._line(title, note, curve, scale)
        yield from self._heat_map()
        if self._report.job:
            yield self._job()

    def _line(self, title: str, note: str, curve: Curve, scale: float = 1, wide: bool = False) -> Iterator[Plot]:
        values = curve.values * scale
        if not (known := values[np.isfinite(values)]).size:
            return
        axes = _axes(wide, _HEIGHT * (1.15 if wide else 1))
        dots = "o" if known.size < 12 else None
        axes.plot(curve.seconds / self._seconds, values, color=_COLOURS["accent"], lw=1.4, marker=dots, ms=3)
        if not wide:
            axes.set_ylim(0, max(known.max(), 1e-9) * 1.15)
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if known.max() >= 1e4 else FuncFormatter(_brief))
        elif known.min() > 0 and known.max() > 50 * known.min():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(_brief))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", lw=0.6)
        self._time_axis(axes, self._span)
        if wide:
            self._step_axis(axes)
        for moment in self._anomalies:
            axes.axvline(
                moment / self._seconds, color=_COLOURS["bad"], lw=1, ls=(0, (3, 2)), gid="anomaly", clip_on=False
            )
        if self._saves:
            marks = np.array(self._saves) / self._seconds, np.zeros(len(self._saves))
            style = {"ls": "", "marker": "^", "ms": 5, "color": _COLOURS["good"], "clip_on": False, "gid": "checkpoint"}
            axes.plot(*marks, transform=axes.get_xaxis_transform(), zorder=5, **style)
        yield Plot(title, note, _svg(axes, title), wide)

    def _heat_map(self) -> Iterator[Plot]:
        values, edges = np.maximum(self._series.outside_backward(), 0) * 1000, self._series.edges
        if not np.isfinite(values).any():
            return
        numbers = [rank.number for rank in self._report.run.ranks]
        together = math.ceil(len(numbers) / _MAX_HEAT_ROWS)
        values = np.fmax.reduceat(values, range(0, len(numbers), together))
        # An image needs evenly spaced columns, and the bins are not.
        columns = np.searchsorted(edges, np.linspace(edges[0], edges[-1], 402)[1:-1]) - 1
        axes = _axes(True, min(3.6, 0.95 + 0.16 * len(values)))
        usual = float(np.nanmedian(values))
        top = max(float(np.nanpercentile(values, 99.5)), 2 * usual, 1e-6)
        extent = edges[0] / self._seconds, edges[-1] / self._seconds, len(values) - 0.5, -0.5
        image = axes.imshow(
            values[:, columns], _HEAT, vmin=0, vmax=top, aspect="auto", extent=extent, interpolation="none"
        )
        rows = range(0, len(values), math.ceil(len(values) / 16))
        axes.set_yticks(rows, [f"rank {numbers[row * together]}" for row in rows])
        self._time_axis(axes, (edges[0], edges[-1]))
        scale = axes.figure.colorbar(image, pad=0.01, aspect=2 + len(values) ** 0.6 * 2, format=FuncFormatter(_brief))
        scale.outline.set_visible(False)
        note = "ms a step outside the backward pass, where ranks wait for each other"
        note += f"; each row is the slowest of {together}" * (together > 1)
        yield Plot("Ranks", note, _svg(axes, "Ranks"), wide=True)

    def _job(self) -> Plot:
        ranks = [run.lead for run in self._report.job_runs]
        name, seconds = _time_unit(ranks[-1].ended - ranks[0].started)
        axes = _axes(True, _HEIGHT)
        for rank in ranks:
            times = (np.append(0, rank.column("time")) + rank.started - ranks[0].started) / seconds
            axes.plot(times, np.append(rank.start_step, rank.column("step")), color=_COLOURS["accent"], lw=1.6)
            if rank.state not in ("running", "completed"):
                axes.plot(times[-1], rank.latest.step, marker="x", color=_COLOURS["bad"], clip_on=False)
        axes.grid(axis="y", lw=0.6)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g} {name}"))
        return Plot("The whole job", "step number over wall time", _svg(axes, "Job"), wide=True)

    def _time_axis(self, axes: Any, span: tuple[float, float]) -> None:
        axes.set_xlim(span[0] / self._seconds, span[1] / self._seconds)
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g} {self._unit}"))

    def _step_axis(self, axes: Any) -> None:
        lead = self._report.run.lead
        steps, first = np.unique(lead.column("step"), return_index=True)
        if len(steps) > 1:
            ticks: Array = np.array(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(steps[0], steps[-1]))
            ticks = ticks[(ticks >= max(1, steps[0])) & (ticks <= steps[-1])]
            top = axes.secondary_xaxis("top")
            places = np.interp(ticks, steps, lead.column("time")[first]) / self._seconds
            top.set_ticks(places, [f"step {tick:,.0f}" for tick in ticks])
            top.spines["top"].set_visible(False)


def _axes(wide: bool, height: float) -> Any:
    return Figure(figsize=(_WIDE if wide else _NARROW, height), layout="constrained").add_subplot()


def _brief(value: float, _: object) -> str:
    return f"{value:,g}"


def _time_unit(seconds: float) -> tuple[str, int]:
    return ("s", 1) if seconds < 300 else ("min", 60) if seconds < 3 * 3600 else ("h", 3600)


def _thinned(moments: list[float], elapsed: float) -> list[float]:
    """Drops marks that would be drawn on top of each other."""
    width = max(elapsed, 1e-3) / _MAX_MARKS
    return sorted({round(moment / width): moment for moment in reversed(moments) if moment <= elapsed}.values())


def _svg(axes: Any, title: str) -> Markup:
    """Takes out matplotlib's fixed size, ids and fonts, so that the page's style sheet applies."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": title}):  # ids must differ between the plots of one page
        axes.figure.savefig(text, format="svg", transparent=True)
    svg = re.sub(
        r"(?s)^.*?<svg [^>]*(viewBox=\"[^\"]*\").*?</metadata>",
        rf'<svg \1 role="img" aria-label="{title}">',
        text.getvalue(),
    )
    svg = re.sub(
        r'<g id="(?:(anomaly|checkpoint)|[^"]*)"', lambda match: f'<g class="{match[1]}"' if match[1] else "<g", svg
    )
    svg = re.sub(
        r'(style="[^"]*?)font: ([\d.]+px)[^;"]*', r"\1font-size: \2", re.sub(r'font-family: [^;"]*;?', "", svg)
    )
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return Markup(svg)
