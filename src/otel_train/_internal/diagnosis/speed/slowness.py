"""Checks for what slows a run down: the input, checkpoints, the garbage collector or a lack of CPU."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.diagnosis.speed import hot_lines
from otel_train._internal.records.ranks import NO_PROGRESS, PAUSES, Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import phases, thresholds
from otel_train._internal.util.wording import counted, duration, share, short_duration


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


def input_bound(run: RecordedRun) -> Finding | None:
    means = mean_steps(run)
    best = min(means, key=lambda step: step.data_share, default=None)
    if best is None or best.data_share <= thresholds.INPUT_BOUND_SHARE:
        return None
    who, wait = "Even the best-fed rank" if len(means) > 1 else "The loop", best.phases["data"]
    evidence = [
        f"{who} waits {short_duration(wait)} for data in a step of {short_duration(best.seconds)}",
        f"With no wait, a step would take {short_duration(best.seconds - wait)}",
    ]
    line = next((each for each in hot_lines.of_rank(best.rank) if each.place.phase == "data"), None)
    if line := line if line and line.share > best.data_share / 3 else None:
        evidence.append(f"{share(line.share)} of a step goes to {line.place}")
    advice = "Give the loader more workers, prepare the data ahead of time, or move it to a local disk."
    headline = f"Input-bound: {share(best.data_share)} of a step is a wait for data"
    return Finding(headline, evidence, advice, phase="data", location=line and str(line.place), gain=best.data_share)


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
    return Finding(headline, evidence, advice, rank=worst.rank.number, phase="checkpoint", gain=part)


def gc_bound(run: RecordedRun) -> Finding | None:
    if not (found := _delayed(run, "gc", thresholds.GC_BOUND_SHARE, thresholds.GC_BOUND_MIN_SECONDS)):
        return None
    culprits, lost, seconds = found
    advice = "Call gc.freeze() after set-up, keep large data in arrays and not in objects, and call gc.collect() less."
    headline = f"GC-bound: Python's garbage collector takes {share(lost / seconds)} of the steps' time"
    evidence = [f"It ran for {duration(lost)} of {duration(seconds)}"]
    return blame(culprits, headline + _on(culprits), evidence, advice, gain=lost / seconds)


def cpu_starved(run: RecordedRun) -> Finding | None:
    if not (found := _delayed(run, "cpu_wait", thresholds.CPU_STARVED_SHARE, thresholds.CPU_STARVED_MIN_SECONDS)):
        return None
    culprits, lost, seconds = found
    advice = "Ask for more CPUs, use fewer loader workers or threads, or look for other work on the same cores."
    headline = f"Starved of CPU: the training thread waits for a CPU {share(lost / seconds)} of the time"
    evidence = [f"It was ready to run and had no CPU for {duration(lost)} of {duration(seconds)}"]
    return blame(culprits, headline + _on(culprits), evidence, advice, gain=lost / seconds)


def _delayed(run: RecordedRun, column: str, limit: float, least: float) -> tuple[list[Rank], float, float] | None:
    """The ranks to name, with the worst one's seconds lost and in all. None, unless the rest are far better."""
    totals = {rank: total for rank in run.ranks if (total := rank.windows.total(column))}
    over = [rank for rank, (lost, seconds) in totals.items() if lost > max(limit * seconds, least)]
    if not over:
        return None
    rest = [lost / seconds for rank, (lost, seconds) in totals.items() if rank not in over]
    worst = max((totals[rank] for rank in over), key=lambda total: total[0] / total[1])
    return over if rest and max(rest) < limit / 3 else [], *worst


def _on(ranks: list[Rank]) -> str:
    return f", on {rank_and_host(*ranks)}" if ranks else ""
