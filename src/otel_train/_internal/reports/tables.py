"""The table that `list` shows, the cells that it shares with `compare`, and their JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from rich.cells import cell_len

from otel_train._internal.records.overview import Overview
from otel_train._internal.reports.contents import money
from otel_train._internal.reports.filters import setting_in_words
from otel_train._internal.reports.sweeps import Sweep
from otel_train._internal.reports.text import escaped
from otel_train._internal.reports.trials import Trial
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.wording import duration, number, short_duration, value_in_words

_PERCENTILES = "p50", "p90", "p99", "max"
_FORMULA_STARTS = "=", "+", "-", "@"
_NESTED = "step_seconds", "phase_seconds", "scalars", "hyperparameters"
# And all that start so.
_LATER_COLUMNS = "metric", "best", "last", "slowdown_phase", "target", "same_", "data_", "first_different", "losses_"
_LATEST_COLUMNS = "smoothed", "verdict", "attempt", "attempts"
_MAX_SETTINGS, _LEAST_SETTINGS = 12, 2
_SETTING_WIDTH = 32
_TEXT_COLUMNS = "id", "name", "state", "verdict", "started (UTC)"


def listing(sweep: Sweep, width: int) -> tuple[list[str], int]:
    """Its lines, and how many differing hyperparameters had no room. Rich would take seconds for a thousand rows."""
    best, scores = f"best {sweep.score_name}" if sweep.is_curve else sweep.metric, sweep.scores
    cells: dict[str, Callable[[Trial], str]] = {
        "id": lambda trial: trial.figures.id,
        "name": lambda trial: trial.figures.name,
        "state": lambda trial: trial.figures.state,
        "verdict": verdict,
    }
    if sweep.is_ranked:
        cells[best] = lambda trial: score(scores[trial].best)
        cells["at step"] = lambda trial: known("{:,}".format, scores[trial].best_step)
        cells["last"] = lambda trial: score(scores[trial].last) * sweep.is_curve
        cells["time"] = lambda trial: duration(trial.figures.elapsed_seconds)
    if not (sweep.is_ranked and sweep.differing):
        cells["started (UTC)"] = lambda trial: trial.figures.started[:16].replace("T", " ")
    if not sweep.is_ranked:
        cells["ranks"] = lambda trial: ranks(trial.figures)
        cells["step"] = lambda trial: f"{trial.figures.step:,}"
        cells["time"] = lambda trial: duration(trial.figures.elapsed_seconds)
        cells["step time"] = lambda trial: step_time(trial.figures, "p50")
        cells["MFU"] = lambda trial: percent(trial.figures.mfu)
    cells["cost"] = lambda trial: money(trial.figures.cost, trial.figures.currency)
    cells["attempts"] = attempts
    cells.setdefault(best, lambda trial: score(scores[trial].best))
    rows = {heading: list(map(cell, sweep.trials)) for heading, cell in cells.items()}
    columns = [_column(heading, row, heading in _TEXT_COLUMNS) for heading, row in rows.items() if any(row)]
    shown = 0
    for name in sweep.differing[:_MAX_SETTINGS]:
        row = [printable(setting_in_words(sweep.settings[trial].get(name)), _SETTING_WIDTH) for trial in sweep.trials]
        column = _column(name, row, is_text=False)
        if sum(cell_len(each[0]) + 2 for each in (*columns, column)) > width and shown >= _LEAST_SETTINGS:
            break
        columns, shown = [*columns, column], shown + 1
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)], len(sweep.differing) - shown


def _column(heading: str, cells: list[str], is_text: bool) -> list[str]:
    texts = [escaped(each) for each in (heading, *cells)]
    widths = [len(each) if each.isascii() else cell_len(each) for each in texts]
    widest = max(widths)
    pads = (" " * (widest - each) for each in widths)
    return [text + pad if is_text else pad + text for text, pad in zip(texts, pads, strict=True)]


def as_json(data: object) -> str:
    return msgspec.json.format(json.dumps(data), indent=2)  # `json` itself indents ten times slower


def as_csv(runs: Sequence[dict[str, Any]]) -> str:
    """The keys of the runs' JSON as columns, with one for each percentile and each differing hyperparameter."""
    rows = []
    for run in runs:
        flat = {name: value for name, value in run.items() if name not in _NESTED}
        later = {name: flat.pop(name) for name in list(flat) if name.startswith(_LATER_COLUMNS)}
        times = {f"step_seconds_{name}": (run["step_seconds"] or {}).get(name) for name in _PERCENTILES}
        later |= {name: flat.pop(name) for name in _LATEST_COLUMNS}
        settings = {f"hyperparameter.{name}": value for name, value in run["hyperparameters"].items()}
        rows.append(flat | times | later | settings)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(csv_cell, row) for row in (rows[0], *(each.values() for each in rows)))
    return text.getvalue()


def csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, also after a semicolon that it takes as a divider."""
    if not isinstance(value, str):
        return value
    parts = escaped(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def known(words: Callable[[Any], str], value: float | None) -> str:
    return "" if value is None else words(value)


def verdict(trial: Trial) -> str:
    """A divergence is shown even where something else ended the run."""
    kind = trial.verdict.kind if trial.verdict else ""
    return kind + ", diverged" * (trial.has_diverged and kind != "diverged")


def attempts(trial: Trial) -> str:
    if trial.attempt is None:
        return f"{trial.attempts:,}" * (trial.attempts > 1)
    return f"{trial.attempt:,} of {trial.attempts:,}"


def ranks(run: Overview) -> str:
    return f"{run.ranks:,}" + f" of {run.world_size:,}" * (run.ranks < run.world_size)


def step_time(run: Overview, percentile: str) -> str:
    return short_duration(run.step_seconds[percentile]) if run.step_seconds else ""


def percent(part: float | None) -> str:
    return "" if part is None else f"{number(part * 100)}%"


def score(value: float | None) -> str:
    return known(value_in_words, value)
