"""Where two runs part: in their first weights, in their data, and in their losses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_train._internal.records.curves import Curve
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog


@dataclass(frozen=True)
class Parting:
    """The fields are keys of `--json`, so they can't be renamed."""

    same_initial_weights: bool | None = None
    same_data: bool | None = None
    data_differs_by_step: int | None = None
    same_losses: bool | None = None
    first_different_step: int | None = None  # absent where the curves are too thin to show the very step
    last_equal_step: int | None = None
    losses_differ_by_step: int | None = None


def parting(run: RecordedRun, other: RecordedRun, losses: Curve | None, other_losses: Curve | None) -> Parting:
    own, theirs = run.lead.digests, other.lead.digests
    is_laid_out_alike = run.world_size == other.world_size and own.sharded == theirs.sharded
    weights = data = data_step = None
    if own.key is not None and own.key == theirs.key:
        if own.weights and theirs.weights and (is_laid_out_alike or _are_whole(run, other)):
            weights = own.weights == theirs.weights
        if is_laid_out_alike:
            data, data_step = _of_data(run, other)
    return Parting(weights, data, data_step, *_of_losses(losses, other_losses))


def _are_whole(*runs: RecordedRun) -> bool:
    return not any(each.lead.digests.sharded or each.lead.info(catalog.ROLE_DATA) is not None for each in runs)


def _of_data(run: RecordedRun, other: RecordedRun) -> tuple[bool | None, int | None]:
    theirs = {rank.number: rank.digests for rank in other.ranks}
    pairs = [(rank.digests, theirs[rank.number]) for rank in run.ranks if rank.number in theirs]
    compared = [
        (step, digest == their.inputs[step])
        for own, their in pairs
        for step, digest in own.inputs.items()
        if own.key == their.key and step in their.inputs
    ]
    first = min((step for step, is_same in compared if not is_same), default=None)
    return first is None if compared else None, first and run.lead.start_step + first


def _of_losses(own: Curve | None, theirs: Curve | None) -> tuple[bool | None, int | None, int | None, int | None]:
    if own is None or theirs is None:
        return None, None, None, None
    steps, here, there = np.intersect1d(own.steps, theirs.steps, return_indices=True)
    first, second = own.values[here], theirs.values[there]
    differing = np.flatnonzero((first != second) & ~(np.isnan(first) & np.isnan(second)))
    if not differing.size:
        return True if steps.size else None, None, int(steps[-1]) if steps.size else None, None
    step, equal = int(steps[differing[0]]), int(steps[differing[0] - 1]) if differing[0] else None
    is_exact = step == (max(own.steps[0], theirs.steps[0]) if equal is None else equal + 1)
    return False, step if is_exact else None, equal, step
