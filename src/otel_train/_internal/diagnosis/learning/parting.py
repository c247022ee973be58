"""Where two runs part: in their first weights, in their data, and in their losses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from otel_train._internal.records.curves import Curve
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog

_Inputs = dict[tuple[int, int, int, str | None], str]  # digests, by step, rank, world size and key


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


def parting(job: Job, other_job: Job, losses: Curve | None, other_losses: Curve | None) -> Parting:
    run, other = job.attempts[0].run, other_job.attempts[0].run
    own, theirs = run.lead.digests, other.lead.digests
    is_laid_out_alike = run.world_size == other.world_size and own.sharded == theirs.sharded
    weights = data = data_step = None
    if own.key is not None and own.key == theirs.key:
        if own.weights and theirs.weights and (is_laid_out_alike or _are_whole(run, other)):
            weights = own.weights == theirs.weights
        if is_laid_out_alike:
            data, data_step = _of_data(_inputs(job), _inputs(other_job))
    return Parting(weights, data, data_step, *_of_losses(losses, other_losses))


def _are_whole(*runs: RecordedRun) -> bool:
    return not any(each.lead.digests.sharded or each.lead.info(catalog.ROLE_DATA) is not None for each in runs)


def _inputs(job: Job) -> _Inputs:
    """Of the steps that were kept."""
    return {
        (rank.start_step + count, rank.number, attempt.run.world_size, rank.digests.key): digest
        for attempt in job.attempts
        for rank in attempt.run.ranks
        for count, digest in rank.digests.inputs.items()
        if rank.start_step + count <= attempt.kept_until
    }


def _of_data(own: _Inputs, theirs: _Inputs) -> tuple[bool | None, int | None]:
    compared = own.keys() & theirs.keys()
    first = min((each[0] for each in compared if own[each] != theirs[each]), default=None)
    return first is None if compared else None, first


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
