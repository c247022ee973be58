"""Where the wall time of a job that was restarted went."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from otel_train._internal.records.arithmetic import ratio, total
from otel_train._internal.records.overview import overview
from otel_train._internal.records.ranks import PAUSES, Rank
from otel_train._internal.records.runs import RecordedRun

_PHASE_WORDS = {"startup": "start-up", "checkpoint": "checkpoints", "evaluation": "evaluation", "stalled": "stalls"}
_OUTSIDE_STEPS = {phase: _PHASE_WORDS.get(phase, phase) for phase in (*_PHASE_WORDS, *PAUSES)}
USES = {
    "kept": "steps that were kept",
    "repeated": "steps that were repeated",
    "unsaved": "steps since the last checkpoint",
    "downtime": "downtime",
    **_OUTSIDE_STEPS,
    "other": "other",
}


@dataclass(frozen=True)
class Use:
    seconds: float
    cost: float | None


@dataclass(frozen=True)
class Attempt:
    id: str
    state: str
    started: str
    elapsed_seconds: float
    first_step: int
    last_step: int
    repeated_steps: int


@dataclass(frozen=True)
class RestartedJob:
    """The fields are keys of `--json`, so they can't be renamed."""

    runs: list[Attempt]
    wall_seconds: float
    goodput: float | None
    time: dict[str, Use]
    currency: str | None
    cost: float | None  # while it ran
    projected_seconds: float | None
    projected_cost: float | None


def job(runs: list[RecordedRun], resumed_at: list[int]) -> RestartedJob:
    """`resumed_at[i]` is the step of run `i` at which the next run took over."""
    figures = [overview(run) for run in runs]
    priced = len({each.currency for each in figures}) == 1 and figures[0].currency is not None
    seconds: Any = Counter()
    costs: Any = Counter()
    attempts = []
    for index, (run, each) in enumerate(zip(runs, figures, strict=True)):
        lead, is_last = run.lead, run is runs[-1]
        kept_until = _kept_by_last(run) if is_last else _kept_until(runs[index:], resumed_at[index:])
        uses = _uses(
            lead, max(rank.latest.stalled for rank in run.ranks), kept_until, "unsaved" if is_last else "repeated"
        )
        if not is_last:
            uses["downtime"] = max(0.0, runs[index + 1].lead.started - lead.ended)
        seconds.update(uses)
        costs.update({use: spent * (each.price_per_hour or 0.0) / 3600 for use, spent in uses.items()})
        repeated = 0 if is_last else max(0, lead.latest.step - max(kept_until, lead.start_step))
        steps = lead.start_step + 1, lead.latest.step, repeated
        attempts.append(Attempt(each.id, each.state, each.started, lead.elapsed, *steps))
    wall, last = sum(seconds.values()), figures[-1]
    earlier_cost = total(each.cost for each in figures[:-1]) if priced else None
    return RestartedJob(
        runs=attempts,
        wall_seconds=wall,
        goodput=ratio(seconds["kept"], wall),
        time={use: Use(seconds[use], costs[use] if priced else None) for use in USES},
        currency=last.currency if priced else None,
        cost=total([earlier_cost, last.cost]),
        projected_seconds=total([wall, last.remaining_seconds]),
        projected_cost=total([earlier_cost, last.projected_cost]),
    )


def _kept_until(runs: list[RecordedRun], resumed_at: list[int]) -> int:
    """The last step of `runs[0]` that the job kept. A later run may go back further than the next one did."""
    kept = resumed_at[0]
    for run, step in zip(runs[1:], resumed_at[1:], strict=False):
        kept = min(kept, step) if step < run.lead.start_step else kept
        if step > run.lead.start_step and not run.lead.start_step:
            break  # it has numbered its steps afresh
    return kept


def _kept_by_last(run: RecordedRun) -> int:
    """If the job's last run ended early, its steps after its last save are lost."""
    lead = run.lead
    saves_are_seen = any(rank.checkpoints for rank in run.ranks)
    if run.state in ("running", "completed", "unknown") or not saves_are_seen:
        return lead.latest.step
    return max(lead.start_step, run.saved_step)


def _uses(rank: Rank, stalled: float, kept_until: int, rest: str) -> dict[str, float]:
    """Seconds for each of `USES`. Steps after `kept_until` count under `rest`.

    `stalled` is the most on any rank: those that wait for a stalled one count that time in their steps.
    """
    latest = rank.latest
    uses = {use: getattr(latest, use) for use in _OUTSIDE_STEPS}
    uses["stalled"] = max(latest.stalled, min(stalled, rank.elapsed - sum(uses.values()) + latest.stalled))
    stepping = min(latest.step_seconds, max(0.0, rank.elapsed - sum(uses.values())))
    steps, spent = [rank.start_step, *rank.column("step")], [0.0, *rank.column("step_seconds")]
    kept = stepping if kept_until >= latest.step else min(stepping, float(np.interp(kept_until, steps, spent)))
    uses.update({"kept": kept, rest: stepping - kept})
    return {**uses, "other": max(0.0, rank.elapsed - sum(uses.values()))}
