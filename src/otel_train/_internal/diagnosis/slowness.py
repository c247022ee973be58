"""Findings about where a run's time goes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from otel_train._internal.core.rates import WARM_UP_STEPS
from otel_train._internal.diagnosis.findings import Finding, place_of
from otel_train._internal.records.ranks import NOTHING_YET, Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog
from otel_train._internal.util.wording import counted, duration, share, short_duration

# The first two are those of the alerts.
STRAGGLER_SHARE = 0.15
INPUT_SHARE = 0.3
CHECKPOINT_SHARE = 0.15
_LEAST_EXCESS_SECONDS = 0.001
_STRAGGLER_ADVICE = {
    "data": "Look at that rank's shard, its loader's workers and its host's disk and network.",
    "forward": "See whether its batches are longer, or its GPU is throttled or shared. Else try without that host.",
    "other": "Look for work that only this rank does in each step, such as logging.",
}


class StepCost(NamedTuple):
    """Mean seconds for each step, after warm-up where the run is long enough."""

    rank: Rank
    step: float
    data: float
    forward: float
    backward: float
    other: float
    checkpoint: float
    evaluation: float


def step_costs(run: RecordedRun) -> list[StepCost]:
    costs = []
    for rank in run.ranks:
        last = rank.latest
        first = rank.warm if rank.warm and last.steps - rank.warm.steps >= WARM_UP_STEPS else NOTHING_YET
        steps = last.steps - first.steps
        if steps >= WARM_UP_STEPS and last.step_seconds - first.step_seconds > 1e-6:
            names = "step_seconds", "data", "forward", "backward", "optimizer", "checkpoint", "evaluation"
            step, data, forward, backward, optimizer, *pauses = (
                max(0.0, getattr(last, name) - getattr(first, name)) / steps for name in names
            )
            # Not the ledger's `other`, which also has what follows the last step.
            other = max(0.0, step - data - forward - backward - optimizer)
            costs.append(StepCost(rank, step, min(data, step), forward, backward, other, *pauses))
    return costs


def straggler(costs: list[StepCost]) -> Iterator[Finding]:
    """The ranks' steps are equally long, since they wait for each other. So each phase is compared."""
    if len(costs) < 2:
        return
    usual_backward = sorted(cost.backward for cost in costs)[len(costs) // 2]
    longest_pause = max(cost.checkpoint + cost.evaluation for cost in costs)
    for phase in _STRAGGLER_ADVICE:
        usual = sorted(getattr(cost, phase) for cost in costs)[(len(costs) - 1) // 4]
        slow = []
        for cost in costs:
            excess = getattr(cost, phase) - usual
            if phase != "data":  # it may be waiting for another rank's checkpoint
                excess -= longest_pause - cost.checkpoint - cost.evaluation
            # Time in `other` may be a barrier's, unless the others wait for it.
            awaited = phase != "other" or usual_backward - cost.backward > excess / 2
            if awaited and excess > max(STRAGGLER_SHARE * cost.step, _LEAST_EXCESS_SECONDS):
                slow.append(cost)
        if slow and (phase == "data" or len(slow) <= len(costs) / 2):
            yield _straggler(sorted(slow, key=lambda cost: -getattr(cost, phase)), phase, usual)
            return


def _straggler(slow: list[StepCost], phase: str, usual: float) -> Finding:
    rank, seconds = slow[0].rank, getattr(slow[0], phase)
    evidence = [
        f"It spends {short_duration(seconds)} a step there, against the others' {short_duration(usual)}",
        f"The difference is {share((seconds - usual) / slow[0].step)} of its step",
    ]
    if slow[1:]:
        evidence.append(f"Also slow there: {ranks_in_words(cost.rank for cost in slow[1:])}")
    for gpu in rank.reading.gpus if rank.reading else ():
        for name, value, attributes in gpu.points:
            if name == catalog.GPU_THROTTLED.name and value and attributes.get(catalog.THROTTLE_REASON) != "power":
                evidence.append(f"Its GPU {gpu.id} is throttled: {attributes.get(catalog.THROTTLE_REASON)}")
    headline = f"Straggler: {place_of(rank)} is slow in phase {phase}"
    return Finding(
        "straggler", headline, evidence, _STRAGGLER_ADVICE[phase], None, rank.number, rank.header.host, phase
    )


def input_bound(costs: list[StepCost]) -> Iterator[Finding]:
    least = min(costs, key=lambda cost: cost.data / cost.step, default=None)
    if least is not None and (part := least.data / least.step) > INPUT_SHARE:
        who = "Even the best-fed rank" if len(costs) > 1 else "It"
        evidence = [
            f"{who} waits {short_duration(least.data)} for data in a step of {short_duration(least.step)}",
            f"With no wait, a step would take {short_duration(least.step - least.data)}",
        ]
        advice = "Give the loader more workers, prepare the data ahead of time, or move it to a local disk."
        yield Finding(
            "input_bound", f"Input-bound: {share(part)} of a step is a wait for data", evidence, advice, phase="data"
        )


def checkpoint_bound(costs: list[StepCost]) -> Iterator[Finding]:
    if not costs:
        return
    most = max(costs, key=lambda cost: cost.checkpoint)
    part = most.checkpoint / (most.step + most.checkpoint + most.evaluation)
    saves = [each for each in most.rank.checkpoints if each.operation == "save"]
    steps = sorted({save.step_number for save in saves})
    if part > CHECKPOINT_SHARE and len(steps) > 1:  # one save says nothing of a longer run
        evidence = [
            f"Checkpoints held {place_of(most.rank)} for {duration(most.rank.latest.checkpoint)}",
            f"The latest took {short_duration(max(0.0, saves[-1].end - saves[-1].start))}, "
            f"and came {counted(steps[-1] - steps[-2], 'step')} after the one before",
        ]
        advice = "Save less often, save asynchronously, or write to faster storage."
        headline = f"Checkpoint-bound: saving takes {share(part)} of the training's time"
        yield Finding("checkpoint_bound", headline, evidence, advice, rank=most.rank.number, phase="checkpoint")
