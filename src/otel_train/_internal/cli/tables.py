"""The rows that `list` and `compare` show, and their CSV."""

from __future__ import annotations

import csv
import dataclasses
import io
from collections.abc import Callable, Sequence
from typing import Any

from otel_train._internal.cli.contents import money, rates_of
from otel_train._internal.cli.text import escaped
from otel_train._internal.records.arithmetic import ratio, total
from otel_train._internal.records.overview import Overview
from otel_train._internal.util.wording import duration, number, short_duration

LIST_HEADINGS = "id", "name", "state", "started (UTC)", "ranks", "step", "time", "step time", "MFU", "cost"
_PERCENTILES = "p50", "p90", "p99", "max"
_FORMULA_STARTS = "=", "+", "-", "@"


def list_row(run: Overview) -> list[str]:
    return [
        *(run.id, run.name, run.state, run.started[:16].replace("T", " "), _ranks(run), f"{run.step:,}"),
        *(duration(run.elapsed_seconds), _step_time(run, "p50"), _percent(run.mfu), money(run.cost, run.currency)),
    ]


def projected_to(run: Overview, total_steps: int) -> Overview:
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


def slowdowns(runs: Sequence[Overview]) -> tuple[str, list[float | None]]:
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


def comparison_rows(runs: Sequence[Overview]) -> list[list[str]]:
    """A column for each run. A row that none of them has is left out."""
    cells: dict[str, Callable[[Overview], str]] = {
        "id": lambda run: run.id,
        "state": lambda run: run.state,
        "device": lambda run: f"{run.devices:,} x {run.device or 'unknown'}",
        "ranks": _ranks,
        "steps": lambda run: f"{run.steps:,}",
        "step time, median": lambda run: _step_time(run, "p50"),
        "step time, p99": lambda run: _step_time(run, "p99"),
        "steps/s": lambda run: _known(number, run.steps_per_second),
        "samples/s": lambda run: _known(number, run.samples_per_second),
        "tokens/s": lambda run: _known(number, run.tokens_per_second),
        "MFU": lambda run: _percent(run.mfu),
        "price for an hour": lambda run: money(run.price_per_hour, run.currency),
        "projected to step": lambda run: _known("{:,}".format, run.planned_steps),
        "projected time": lambda run: _known(duration, run.projected_seconds),
        "projected cost": lambda run: money(run.projected_cost, run.currency),
    }
    rows = [[label, *map(cell, runs)] for label, cell in cells.items()]
    unit, slower = slowdowns(runs)
    rows.append([f"time for the same {unit}", "", *(_known("{:+.1%}".format, each) for each in slower[1:])])
    return [row for row in rows if any(row[1:])]


def as_csv(runs: Sequence[dict[str, Any]]) -> str:
    """The keys of the runs' JSON as columns, with one for each percentile and none for the phases."""
    rows = []
    for run in runs:
        times = {f"step_seconds_{name}": (run["step_seconds"] or {}).get(name) for name in _PERCENTILES}
        flat = {name: value for name, value in run.items() if name not in ("step_seconds", "phase_seconds")}
        rows.append({name: _cell(value) for name, value in (flat | times).items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, also after a semicolon that it takes as a divider."""
    if not isinstance(value, str):
        return value
    parts = escaped(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def _known(words: Callable[[Any], str], value: float | None) -> str:
    return "" if value is None else words(value)


def _ranks(run: Overview) -> str:
    return f"{run.ranks:,}" + f" of {run.world_size:,}" * (run.ranks < run.world_size)


def _step_time(run: Overview, percentile: str) -> str:
    return short_duration(run.step_seconds[percentile]) if run.step_seconds else ""


def _percent(part: float | None) -> str:
    return "" if part is None else f"{number(part * 100)}%"
