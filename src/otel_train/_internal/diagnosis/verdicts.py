"""Every conclusion that a report can reach. To add one, write a check and give it a row in `VERDICTS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from otel_train._internal.diagnosis import divergence, endings, slowness, stalls
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.records.ranks import NO_PROGRESS
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog
from otel_train._internal.util.wording import counted, share


class Verdict(NamedTuple):
    kind: str  # its name in `--json`
    tone: Literal["bad", "warning"]  # its colour, in the terminal and on the page
    check: Callable[[RecordedRun], Finding | None]


# The report lists its findings in this order, and the first is its verdict. So a cause comes before its effects.
VERDICTS = (
    Verdict("out_of_memory", "bad", endings.out_of_memory),
    Verdict("diverged", "bad", divergence.diverged),
    Verdict("stalled", "bad", stalls.hang),
    Verdict("failed", "bad", endings.failed),
    Verdict("killed", "bad", endings.killed),
    Verdict("stalled", "bad", stalls.hang_after_a_crash),
    Verdict("preempted", "warning", endings.preempted),
    Verdict("stalled", "bad", stalls.past_stalls),
    Verdict("straggler", "warning", slowness.straggler),
    Verdict("input_bound", "warning", slowness.input_bound),
    Verdict("checkpoint_bound", "warning", slowness.checkpoint_bound),
    Verdict("interrupted", "warning", endings.interrupted),  # last: Ctrl-C is how a trial run normally ends
)
# Any other anomaly is called by its event's name: `training.loss_spike` is a "loss spike".
_ANOMALY_NOUNS = {catalog.NONFINITE_EVENT: "non-finite value", catalog.OUT_OF_MEMORY_EVENT: "failed allocation"}


def findings(run: RecordedRun) -> list[Finding]:
    """Never empty: a run in which no check finds anything is `healthy`, or `unknown` if its record can't show that."""
    if found := [replace(finding, kind=row.kind) for row in VERDICTS if (finding := row.check(run))]:
        return found
    if damaged := [rank for rank in run.ranks if rank.has_damaged_lines()]:
        evidence = [
            f"The record of {ranks_in_words(damaged)} is damaged, and a lost line may have held an anomaly",
            "Nothing was found in the lines that could be read",
        ]
        return [Finding("Can't tell", evidence, "If this is a copy, report on the original.", kind="unknown")]
    if all(rank.latest is NO_PROGRESS for rank in run.ranks):
        return [Finding("Too early to tell", ["The record has no figures yet"], kind="unknown")]
    return [_healthy(run)]


def tone(finding: Finding) -> str:
    if finding.kind == "healthy":
        return "good"
    return next((row.tone for row in VERDICTS if row.kind == finding.kind), "warning")


def _healthy(run: RecordedRun) -> Finding:
    if anomalies := [counted(count, _noun(name)) for name, count in run.anomaly_counts().items()]:
        evidence = [f"It got over {' and '.join(anomalies)}"]
    elif any(rank.info(catalog.filled(catalog.SOURCE, "loss")) for rank in run.ranks):
        evidence = ["No non-finite loss, spike or stall"]
    else:
        evidence = ["No stall. Its loss was not seen"]
    if not (means := slowness.mean_steps(run)):
        evidence.append("It has too few steps to judge its speed")
    elif data_share := max(step.data_share for step in means):
        evidence.append(f"Waiting for data takes {share(data_share)} of a step")
    if len(means) > 1:
        evidence.append(f"None of the {len(means):,} ranks with a record holds the others up")
    return Finding("Healthy", evidence, kind="healthy")


def _noun(event_name: str) -> str:
    return _ANOMALY_NOUNS.get(event_name) or event_name.removeprefix("training.").replace("_", " ")
