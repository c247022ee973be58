"""Checks whether the loss, or a watched value, has become non-finite or blown up."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.util.wording import counted

_ADVICE = "Lower the learning rate or clip gradients, and look at the batches just before that step."


class Onset(NamedTuple):
    step: int
    in_loss: bool  # and not in a watched value
    is_finite: bool


def diverged(run: RecordedRun) -> Finding | None:
    if nonfinite := run.events(catalog.NONFINITE_EVENT):
        rank, event = nonfinite[0]
        name, value = event.attributes.get(catalog.SCALAR_NAME), event.attributes.get(catalog.NONFINITE_VALUE)
        first = list(dict.fromkeys(each for each, other in nonfinite if other.step == event.step))
        evidence = [f"{name or 'The loss'} was {value} on {rank_and_host(*first)}"]
        if steps := rank.value(catalog.NONFINITE_STEPS):
            now = "it is still not finite" if rank.latest.loss is None else f"it is back at {rank.latest.loss:.4g}"
            evidence.append(f"{counted(int(steps), 'step')} had no finite loss; {now}")
        # In a pipeline only the last stage has a loss, wherever it went wrong.
        is_own = name is None and len(first) < sum(map(has_loss, run.ranks)) and all(map(has_loss, run.ranks))
        return _finding(first if is_own or run.world_size == 1 else [], rank, event.step, evidence)
    for rank in run.ranks:
        if found := _blown_up(rank):
            return _finding([rank] * (run.world_size == 1), rank, *found)
        if poisoned := rank.nonfinite_save:
            evidence = ["The weights held a NaN when they were saved there"]
            return _finding([rank] * (run.world_size == 1), rank, poisoned.step_number, evidence)
    return None


def onset(run: RecordedRun) -> Onset | None:
    if nonfinite := run.events(catalog.NONFINITE_EVENT):
        return Onset(nonfinite[0][1].step, catalog.SCALAR_NAME not in nonfinite[0][1].attributes, False)
    return next((Onset(found[0], True, True) for rank in run.ranks if (found := _blown_up(rank))), None)


def has_loss(rank: Rank) -> bool:
    return bool(rank.info(catalog.filled(catalog.SOURCE, "loss")))


def _blown_up(rank: Rank) -> tuple[int, list[str]] | None:
    """The step and the evidence, if the loss is finite but has stayed far above where it was."""
    enough = thresholds.DIVERGED_MIN_LOSSES
    steps, losses = rank.column("step"), rank.column("loss")
    is_new = (np.diff(steps, prepend=0) > 0) & np.isfinite(losses)
    steps, losses = steps[is_new], losses[is_new]
    if len(losses) < enough:
        return None
    latest = float(losses[-1])
    for spike in rank.events(catalog.SPIKE_EVENT):
        usual = spike.attributes.get(catalog.USUAL_LOSS)
        if not isinstance(usual, float) or not 0 < (high := thresholds.DIVERGED_SPIKE_FACTOR * usual) < latest:
            continue
        if len(after := losses[steps >= spike.step]) >= enough and after.min() > high:
            return spike.step, [f"The loss jumped from about {usual:.4g} and has stayed up, at {latest:.4g}"]
    first = max(rank.early_losses, default=0.0)
    if first > 0 and losses[-enough:].min() > (limit := thresholds.DIVERGED_GROWTH_FACTOR * first):
        return int(steps[losses > limit][0]), [f"The loss has grown from about {first:.4g} to {latest:.4g}"]
    return None


def _finding(culprits: list[Rank], seen_on: Rank, step: int, evidence: list[str]) -> Finding:
    where = {"rank": seen_on.number, "host": seen_on.header.host}
    return blame(culprits, f"Diverged at step {step:,}", evidence, _ADVICE, step=step, **where)
