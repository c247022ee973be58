"""Puts the findings about a run in order. The first is the verdict."""

from __future__ import annotations

from collections import Counter

from otel_train._internal.diagnosis import failures, slowness
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.records.ranks import NOTHING_YET
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog
from otel_train._internal.util.wording import counted, share

ANOMALY_NOUNS = {
    catalog.NONFINITE_EVENT: "non-finite value",
    catalog.SPIKE_EVENT: "loss spike",
    catalog.STALL_EVENT: "stall",
    catalog.OUT_OF_MEMORY_EVENT: "failed allocation",
}


def findings(run: RecordedRun) -> list[Finding]:
    """A cause comes before what it led to."""
    costs, hung, ended = slowness.step_costs(run), list(failures.hang(run)), list(failures.ending(run))
    # Ranks hang because another has died, and are killed because they hang.
    died_first = hung and ended and ended[0].kind in ("killed", "failed") and not _has_stalled(run, ended[0].rank)
    # Ctrl-C is how a trial run ends, and says nothing of it.
    by_hand = [each for each in ended if each.kind == "interrupted"]
    found = [
        *failures.out_of_memory(run),
        *failures.divergence(run),
        *(ended + hung if died_first and not by_hand else hung + [each for each in ended if each not in by_hand]),
        *([] if hung else failures.past_stalls(run)),
        *slowness.straggler(costs),
        *slowness.input_bound(costs),
        *slowness.checkpoint_bound(costs),
        *by_hand,
    ]
    if found:
        return found
    if all(rank.latest is NOTHING_YET for rank in run.ranks):
        return [Finding("unknown", "Too early to tell", ["The record has no figures yet"])]
    return [_healthy(run, costs)]


def anomaly_counts(run: RecordedRun) -> Counter[str]:
    counts: Counter[str] = Counter()
    for rank in run.ranks:
        counts.update(event.name for event in rank.anomalies)
        counts.update(rank.repeats)
    return counts


def _has_stalled(run: RecordedRun, number: int | None) -> bool:
    return any(rank.number == number for rank, _ in run.events(catalog.STALL_EVENT))


def _healthy(run: RecordedRun, costs: list[slowness.StepCost]) -> Finding:
    seen = [counted(count, ANOMALY_NOUNS[name]) for name, count in anomaly_counts(run).items() if name in ANOMALY_NOUNS]
    if seen:
        evidence = [f"It got over {' and '.join(seen)}"]
    elif any(rank.info(catalog.filled(catalog.SOURCE, "loss")) for rank in run.ranks):
        evidence = ["No non-finite loss, spike or stall"]
    else:
        evidence = ["No stall. Its loss was not seen"]
    if not costs:
        evidence.append("It has too few steps to judge its speed")
    elif any(cost.data for cost in costs):
        evidence.append(f"Waiting for data takes {share(max(cost.data / cost.step for cost in costs))} of a step")
    if len(costs) > 1:
        evidence.append(f"None of the {len(costs):,} ranks with a record holds the others up")
    return Finding("healthy", "Healthy", evidence)
