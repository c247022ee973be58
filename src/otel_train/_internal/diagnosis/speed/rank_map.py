"""Each rank's time over the steps, in the measure by which a straggler was named, so that a map shows the verdict."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.gpus import Speeds
from otel_train._internal.diagnosis.speed.stragglers import comparable
from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.records.series import Series
from otel_train._internal.schema import phases

_MAX_COLUMNS = 100


class RankMap(NamedTuple):
    measure: str
    unit: str
    axis: str  # steps or seconds
    edges: Array
    values: Array  # a row for each rank, and a column between each two edges. NaN is unknown


def rank_map(run: RecordedRun, straggler: Finding | None) -> RankMap:
    phase = straggler.phase if straggler else None
    if straggler and not phase and (of_gpus := _of_gpus(run)):
        return of_gpus
    has_waits = all(
        len(rank.windows) and np.isfinite(rank.windows.column("peer_wait")[-1]) for rank in run.ranks
    ) and not any(rank.reading and rank.reading.accelerated for rank in run.ranks)
    if not len(windows := run.lead.windows) or not (phase or has_waits):
        series = Series(run)
        measure = "a step, leaving out the backward pass, in which ranks wait for each other"
        return RankMap(measure, "ms", "seconds", series.edges, np.maximum(series.outside_backward(), 0) * 1000)
    edges = _edges(windows.column("until"), float(windows.column("until")[0] - windows.column("steps")[0]))
    rows = [_binned(edges, r.windows.column("until"), _own(r, phase), r.windows.column("steps")) for r in run.ranks]
    measure = f"a step {f'in phase {phase}' if phase else 'of own work'}, without the waits for other ranks"
    return RankMap(measure, "ms", "steps", edges + run.lead.start_step, np.maximum(rows, 0) * 1000)


def _own(rank: Rank, phase: str | None) -> Array:
    column = rank.windows.column
    if phase in phases.IN_STEP:
        return column(phase)
    own: Array = column("seconds") - np.nan_to_num(column("peer_wait"))
    return own - sum(column(each) for each in phases.IN_STEP) if phase else own


def _of_gpus(run: RecordedRun) -> RankMap | None:
    groups = [(peers, Speeds(peers)) for peers in comparable(run) if all(rank.windows.gpu_work for rank in peers)]
    if (kind := next((each.kind for _, speeds in groups for each in speeds.slow()), None)) is None:
        return None
    edges = _edges(np.unique(np.concatenate([speeds.ends for _, speeds in groups])), 0.0)
    rows = {
        rank: _binned(edges, speeds.ends, 100 * (1 + excess), np.ones(len(excess)))
        for peers, speeds in groups
        for rank, excess in zip(peers, speeds.excess(kind), strict=True)
    }
    values = np.array([rows.get(rank, np.full(len(edges) - 1, np.nan)) for rank in run.ranks])
    return RankMap(
        "of the time that a quick GPU takes for the same work", "%", "steps", edges + run.lead.start_step, values
    )


def _edges(ends: Array, start: float) -> Array:
    """About evenly spaced, and each at the end of a window."""
    places = np.searchsorted(ends, np.linspace(start, ends[-1], _MAX_COLUMNS + 1)[1:])
    return np.append(start, ends[np.unique(np.minimum(places, len(ends) - 1))])


def _binned(edges: Array, ends: Array, amounts: Array, weights: Array) -> Array:
    known = np.isfinite(amounts) & (ends > edges[0]) & (ends <= edges[-1])
    bins = np.searchsorted(edges, ends[known]) - 1
    amount, weight = (np.bincount(bins, each[known], len(edges) - 1) for each in (amounts, weights))
    return np.asarray(amount / np.where(weight > 0, weight, np.nan))
