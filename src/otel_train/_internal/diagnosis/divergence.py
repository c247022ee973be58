"""Checks whether the loss, or a watched value, has become non-finite or blown up."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from otel_train._internal.diagnosis.checkpoints import last_good_checkpoint, path_and_step
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.util.wording import counted


def diverged(run: RecordedRun) -> Finding | None:
    if nonfinite := run.events(catalog.NONFINITE_EVENT):
        rank, event = nonfinite[0]
        name, value = event.attributes.get(catalog.SCALAR_NAME), event.attributes.get(catalog.NONFINITE_VALUE)
        evidence = [f"{name or 'The loss'} was {value} on {rank_and_host(rank)}"]
        if steps := rank.value(catalog.NONFINITE_STEPS):
            now = "it is still not finite" if rank.latest.loss is None else f"it is back at {rank.latest.loss:.4g}"
            evidence.append(f"{counted(int(steps), 'step')} had no finite loss; {now}")
        return _finding(run, rank, event.step, evidence)
    return next((_finding(run, rank, *found) for rank in run.ranks if (found := _blown_up(rank))), None)


def _blown_up(rank: Rank) -> tuple[int, list[str]] | None:
    """The step and the evidence, if the loss is finite but has stayed far above where it was."""
    enough = thresholds.DIVERGED_MIN_LOSSES
    steps, losses = rank.column("step"), rank.column("loss")
    is_new = (np.diff(steps, prepend=0) > 0) & np.isfinite(losses)
    steps, losses = steps[is_new], losses[is_new]
    if len(losses) < enough:
        return None
    for spike in rank.events(catalog.SPIKE_EVENT):
        usual, after = spike.attributes.get(catalog.USUAL_LOSS), losses[steps >= spike.step]
        if not isinstance(usual, float) or usual <= 0 or len(after) < enough:
            continue
        if after.min() > thresholds.DIVERGED_SPIKE_FACTOR * usual:
            return spike.step, [f"The loss jumped from about {usual:.4g} and has stayed up, at {losses[-1]:.4g}"]
    first = max((loss for _, loss in rank.early_losses[:enough]), default=0.0)
    if first > 0 and losses[-enough:].min() > (limit := thresholds.DIVERGED_GROWTH_FACTOR * first):
        return int(steps[losses > limit][0]), [f"The loss has grown from about {first:.4g} to {losses[-1]:.4g}"]
    return None


def _finding(run: RecordedRun, rank: Rank, step: int, evidence: list[str]) -> Finding:
    advice = "Lower the learning rate or clip gradients, and look at the batches just before that step."
    if good := last_good_checkpoint(run, before=step):
        evidence.append(f"The last good checkpoint is {path_and_step(good)}")
        advice = f"Resume from that checkpoint. {advice}"
    elif any(each.step_number < step for each in run.checkpoints()):
        evidence.append("No good checkpoint is left: the earlier ones failed or have been overwritten")
    else:
        evidence.append("No checkpoint was saved before it")
    found = blame(rank, f"Diverged at step {step:,}", evidence, advice, step=step)
    return replace(found, checkpoint=good.path, checkpoint_step=good.step_number) if good else found
