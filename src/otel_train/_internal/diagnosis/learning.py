"""Checks whether the updates change anything."""

from __future__ import annotations

from otel_train._internal.core.health.judgements import SKIPPED, main_inert_reason
from otel_train._internal.core.steps.trained import NO_GRADIENTS, ZERO_RATE
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds

_REASONS = {
    SKIPPED: ("The gradient scaler skipped the update", "Find what overflows, or train in bfloat16."),
    ZERO_RATE: ("The learning rate was 0", "See that the schedule is stepped, and is as long as the run."),
    NO_GRADIENTS: (
        "No parameter of the optimizer had a gradient",
        "Call backward() before step() and zero_grad() after it, and give the optimizer the model that is called.",
    ),
}


def not_learning(run: RecordedRun) -> Finding | None:
    found = {rank: main for rank in run.ranks if (main := _main_reason(rank))}
    if not found:
        return None
    rank, (reason, count, steps) = next(iter(found.items()))
    what, advice = _REASONS[reason]
    everyone = len(found) == len(run.ranks)
    # A pipeline's stage may be frozen by design.
    if not everyone and rank.info(catalog.ROLE_PIPELINE) is not None:
        return None
    headline = "Not learning: most updates change nothing" + ("" if everyone else f" on {rank_and_host(*found)}")
    return blame([] if everyone else list(found), headline, [f"{what} in {count:,} of {steps:,} steps"], advice)


def why_unchecked(run: RecordedRun) -> str | None:
    if max(rank.latest.steps for rank in run.ranks) <= thresholds.NOT_LEARNING_MIN_STEPS:
        return "it has too few steps"
    if all(rank.reading is None or rank.reading.inert_steps is None for rank in run.ranks):
        return "the record does not have its optimizer's updates"
    return None


def _main_reason(rank: Rank) -> tuple[str, int, int] | None:
    if (reading := rank.reading) is None:
        return None
    inert = {reason: count for reason, count in (reading.inert_steps or {}).items() if reason in _REASONS}
    main = main_inert_reason(inert, int(rank.value(catalog.SKIPPED_STEPS) or 0), rank.latest.steps)
    return (*main, rank.latest.steps) if main else None
