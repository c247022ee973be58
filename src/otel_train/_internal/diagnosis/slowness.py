"""Checks for what slows a run down: one rank, the input, or checkpoints."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import NO_PROGRESS, PAUSES, Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog, phases, thresholds
from otel_train._internal.util.wording import counted, duration, share, short_duration

_STRAGGLER_ADVICE = {
    "data": "Look at that rank's shard, its loader's workers and its host's disk and network.",
    "forward": "See whether its batches are longer, or its GPU is throttled or shared. Else try without that host.",
    "other": "Look for work that only this rank does in each step, such as logging.",
}


class MeanStep(NamedTuple):
    """One rank's average step. Warm-up is left out where the run is long enough."""

    rank: Rank
    seconds: float
    phases: dict[str, float]  # seconds a step, with the pauses between steps

    @property
    def paused(self) -> float:
        return sum(self.phases[phase] for phase in PAUSES)

    @property
    def data_share(self) -> float:
        return self.phases["data"] / self.seconds


def mean_steps(run: RecordedRun) -> list[MeanStep]:
    """For each rank that has enough steps to judge."""
    means = []
    for rank in run.ranks:
        first, last = rank.after_warm_up, rank.latest
        if first is None or last.steps - first.steps < thresholds.WARM_UP_STEPS:
            first = NO_PROGRESS
        steps, seconds = last.steps - first.steps, last.step_seconds - first.step_seconds
        if steps >= thresholds.WARM_UP_STEPS and seconds > 1e-6:
            spent = {phase: max(0.0, getattr(last, phase) - getattr(first, phase)) for phase in phases.NAMES}
            # The record's own `other` also has the time after the last step.
            spent["other"] = max(0.0, seconds - sum(spent[phase] for phase in phases.IN_STEP))
            spent["data"] = min(spent["data"], seconds)
            means.append(MeanStep(rank, seconds / steps, {phase: each / steps for phase, each in spent.items()}))
    return means


def straggler(run: RecordedRun) -> Finding | None:
    """Ranks wait for each other, so their steps are equally long. A straggler shows in one phase of its own work.

    deploy/prometheus/templates/recording_rules.yml.j2 has this rule in PromQL, and a test holds the two together.
    """
    if len(means := mean_steps(run)) < 2:
        return None
    median_backward = sorted(step.phases["backward"] for step in means)[len(means) // 2]
    longest_pause = max(step.paused for step in means)
    for phase in thresholds.STRAGGLER_PHASES:
        baseline = sorted(step.phases[phase] for step in means)[int((len(means) - 1) * thresholds.STRAGGLER_BASELINE)]
        slow = []
        for step in means:
            excess = step.phases[phase] - baseline
            if phase != "data":  # it may be waiting for another rank's checkpoint or evaluation
                excess -= longest_pause - step.paused
            peers_wait = median_backward - step.phases["backward"] > thresholds.STRAGGLER_PEER_WAIT * excess
            limit = max(thresholds.STRAGGLER_SHARE * step.seconds, thresholds.STRAGGLER_MIN_SECONDS)
            if excess > limit and (phase != "other" or peers_wait):
                slow.append(step)
        if slow and (phase == "data" or len(slow) <= thresholds.STRAGGLER_MAX_RANKS * len(means)):
            return _straggler(sorted(slow, key=lambda step: -step.phases[phase]), phase, baseline)
    return None


def _straggler(slow: list[MeanStep], phase: str, baseline: float) -> Finding:
    rank, seconds = slow[0].rank, slow[0].phases[phase]
    evidence = [
        f"It spends {short_duration(seconds)} a step there, against the others' {short_duration(baseline)}",
        f"The difference is {share((seconds - baseline) / slow[0].seconds)} of its step",
    ]
    if slow[1:]:
        evidence.append(f"Also slow there: {ranks_in_words(step.rank for step in slow[1:])}")
    for gpu in rank.reading.gpus if rank.reading else ():
        for name, value, attributes in gpu.points:
            if name == catalog.GPU_THROTTLED.name and value and attributes.get(catalog.THROTTLE_REASON) != "power":
                evidence.append(f"Its GPU {gpu.id} is throttled: {attributes.get(catalog.THROTTLE_REASON)}")
    headline = f"Straggler: {rank_and_host(rank)} is slow in phase {phase}"
    return blame(rank, headline, evidence, _STRAGGLER_ADVICE.get(phase), phase=phase)


def input_bound(run: RecordedRun) -> Finding | None:
    means = mean_steps(run)
    best = min(means, key=lambda step: step.data_share, default=None)
    if best is None or best.data_share <= thresholds.INPUT_BOUND_SHARE:
        return None
    who, wait = "Even the best-fed rank" if len(means) > 1 else "It", best.phases["data"]
    evidence = [
        f"{who} waits {short_duration(wait)} for data in a step of {short_duration(best.seconds)}",
        f"With no wait, a step would take {short_duration(best.seconds - wait)}",
    ]
    advice = "Give the loader more workers, prepare the data ahead of time, or move it to a local disk."
    headline = f"Input-bound: {share(best.data_share)} of a step is a wait for data"
    return Finding(headline, evidence, advice, phase="data")


def checkpoint_bound(run: RecordedRun) -> Finding | None:
    if (worst := max(mean_steps(run), key=lambda step: step.phases["checkpoint"], default=None)) is None:
        return None
    part = worst.phases["checkpoint"] / (worst.seconds + worst.paused)
    saves = [each for each in worst.rank.checkpoints if each.operation == "save"]
    steps = sorted({save.step_number for save in saves})
    if part <= thresholds.CHECKPOINT_BOUND_SHARE or len(steps) < 2:  # one save does not show how often they come
        return None
    evidence = [
        f"Checkpoints held {rank_and_host(worst.rank)} for {duration(worst.rank.latest.checkpoint)}",
        f"The latest took {short_duration(max(0.0, saves[-1].end - saves[-1].start))}, "
        f"and came {counted(steps[-1] - steps[-2], 'step')} after the one before",
    ]
    advice = "Save less often, save asynchronously, or write to faster storage."
    headline = f"Checkpoint-bound: saving takes {share(part)} of the training's time"
    return Finding(headline, evidence, advice, rank=worst.rank.number, phase="checkpoint")
