"""Checks whether the updates change anything."""

from __future__ import annotations

from otel_train._internal.core.health.judgements import main_inert_reason
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.diagnosis.learning import mistakes
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.mistakes import INERT, NOT_LEARNING


def not_learning(run: RecordedRun) -> Finding | None:
    """In most of the steps, or in a long last stretch of them."""
    most = {rank: main for rank in run.ranks if (main := _main_reason(rank))}
    stretches = dict(mistakes.standing(NOT_LEARNING, run))
    if not (ranks := list(most | stretches)) or mistakes.is_skipped(NOT_LEARNING, run):
        return None
    everyone = len(ranks) == len(run.ranks)
    # A pipeline's stage may be frozen by design.
    if not everyone and ranks[0].info(catalog.ROLE_PIPELINE) is not None:
        return None
    named, stretch = [] if everyone else ranks, stretches.get(ranks[0])
    where = f" on {rank_and_host(*named)}" if named else ""
    details = {"step": stretch.step, "location": stretch.location} if stretch else {}
    if stretch is not None and not most:
        return blame(
            named, f"Not learning since step {stretch.step:,}{where}", [stretch.evidence], stretch.advice, **details
        )
    reason, count, steps = most[ranks[0]]
    evidence = [f"{INERT[reason].headline} in {count:,} of {steps:,} steps"]
    return blame(named, f"Not learning: most updates change nothing{where}", evidence, INERT[reason].advice, **details)


def why_unchecked(run: RecordedRun) -> str | None:
    if mistakes.is_skipped(NOT_LEARNING, run):
        return mistakes.why_unchecked(NOT_LEARNING, run)
    if max(rank.latest.steps for rank in run.ranks) <= thresholds.NOT_LEARNING_MIN_STEPS:
        return "it has too few steps"
    if all(rank.reading is None or rank.reading.inert_steps is None for rank in run.ranks):
        return "the record does not have its optimizer's updates"
    return mistakes.why_unchecked(NOT_LEARNING, run)


def _main_reason(rank: Rank) -> tuple[str, int, int] | None:
    if (reading := rank.reading) is None:
        return None
    inert = {reason: count for reason, count in (reading.inert_steps or {}).items() if reason in INERT}
    main = main_inert_reason(inert, int(rank.value(catalog.SKIPPED_STEPS) or 0), rank.latest.steps)
    return (*main, rank.latest.steps) if main else None
