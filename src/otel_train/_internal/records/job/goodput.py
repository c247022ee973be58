"""Where the wall time of a job that was restarted went."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from otel_train._internal.records.arithmetic import ratio, total
from otel_train._internal.records.job.attempts import Attempt, summed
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
class AttemptRow:
    id: str
    state: str
    started: str
    elapsed_seconds: float
    first_step: int
    last_step: int
    repeated_steps: int
    verdict: str | None
    cost: float | None


@dataclass(frozen=True)
class RestartedJob:
    """The fields are keys of `--json`, so they can't be renamed."""

    runs: list[AttemptRow]
    wall_seconds: float
    goodput: float | None
    time: dict[str, Use]
    currency: str | None
    cost: float | None  # while it ran
    projected_seconds: float | None
    projected_cost: float | None


def goodput(attempts: list[Attempt], verdicts: list[str | None]) -> RestartedJob:
    figures = [each.figures for each in attempts]
    priced = len({each.currency for each in figures}) == 1 and figures[0].currency is not None
    seconds: Any = Counter()
    costs: Any = Counter()
    rows = []
    for attempt, following, verdict in zip(attempts, [*attempts[1:], None], verdicts, strict=True):
        run, lead, each = attempt.run, attempt.run.lead, attempt.figures
        is_open = math.isinf(attempt.kept_until)
        kept_until, rest = (_kept_by_last(run), "unsaved") if is_open else (attempt.kept_until, "repeated")
        uses = _uses(lead, max(rank.latest.stalled for rank in run.ranks), kept_until, rest)
        if following:
            uses["downtime"] = max(0.0, following.run.lead.started - lead.ended)
        seconds.update(uses)
        costs.update({use: spent * (each.price_per_hour or 0.0) / 3600 for use, spent in uses.items()})
        steps = lead.start_step + 1, run.step, attempt.thrown_away
        rows.append(AttemptRow(each.id, each.state, each.started, lead.elapsed, *steps, verdict, each.cost))
    wall, whole = sum(seconds.values()), summed(figures)
    return RestartedJob(
        runs=rows,
        wall_seconds=wall,
        goodput=ratio(seconds["kept"], wall),
        time={use: Use(seconds[use], costs[use] if priced else None) for use in USES},
        currency=whole.currency if priced else None,
        cost=whole.cost,
        projected_seconds=total([wall, whole.remaining_seconds]),
        projected_cost=whole.projected_cost,
    )


def _kept_by_last(run: RecordedRun) -> int:
    """If the job's last run ended early, its steps after its last save are lost."""
    lead = run.lead
    saves_are_seen = any(rank.checkpoints for rank in run.ranks)
    if run.state in ("running", "completed", "unknown") or not saves_are_seen:
        return lead.latest.step
    return max(lead.start_step, run.saved_step)


def _uses(rank: Rank, stalled: float, kept_until: float, rest: str) -> dict[str, float]:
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
