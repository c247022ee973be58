"""Checks for ranks that wait for one another because their work differs: from step to step, or by pipeline stage."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from otel_train._internal.core.speed.step_samples import stands_for
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.speed.slowness import mean_steps
from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.util.wording import number, share, short_duration

_EXPLAINS = 0.7  # the correlation of the ranks' work with their tokens
_PREDICTS, _FEWEST_TIMED = 0.9, 12  # the same, where a GPU's few timed steps must stand for the others
_HICCUP_SHARE = 0.02  # of the steps, at the least two


class _Steps(NamedTuple):
    """A row for each rank, and a column for each step that they all have."""

    ranks: list[Rank]
    work: Array
    amounts: Array
    weights: Array


def imbalanced(run: RecordedRun) -> Finding | None:
    if run.world_size == 1 or not (means := mean_steps(run)):
        return None
    step_seconds = min(each.seconds for each in means)
    tables = filter(None, map(_steps_of, _replicas(run)))
    found = [_by_stage(run, step_seconds), *(_by_step(table, step_seconds) for table in tables)]
    return max(filter(None, found), key=lambda each: each.gain or 0.0, default=None)


def why_unchecked(run: RecordedRun) -> str | None:
    if run.world_size == 1:
        return "it has one rank"
    groups, has_stages = _replicas(run), run.lead.info(catalog.ROLE_PIPELINE) is not None
    if not has_stages and any(rank.reading and rank.reading.point_to_point for rank in run.ranks):
        return "its ranks send to one another, and their stages are not known"
    if has_stages and len(_stage_work(run)) < 2:
        return "its stages' work was not timed"
    if min(len(rank.work) for rank in run.ranks) < thresholds.IMBALANCE_MIN_STEPS:
        return "it has too few steps"
    is_checked = (has_stages or groups) and all(map(_steps_of, groups))
    return None if is_checked else "the ranks' own work in single steps is not known"


def _replicas(run: RecordedRun) -> list[list[Rank]]:
    alike: defaultdict[object, list[Rank]] = defaultdict(list)
    for rank in run.ranks:
        stage = rank.info(catalog.ROLE_PIPELINE)
        if stage is not None or not (rank.reading and rank.reading.point_to_point):
            alike[stage, rank.info(catalog.PARAMETERS)].append(rank)
    return [ranks for ranks in alike.values() if len(ranks) > 1]


def _steps_of(ranks: list[Rank]) -> _Steps | None:
    common = functools.reduce(np.intersect1d, (rank.work.steps for rank in ranks))
    if len(common) < thresholds.IMBALANCE_MIN_STEPS:
        return None
    rows = [rank.work.values[np.intersect1d(rank.work.steps, common, return_indices=True)[1]] for rank in ranks]
    work, amounts = np.array(rows, dtype=float).transpose(2, 0, 1)
    if any(rank.reading and rank.reading.accelerated for rank in ranks):
        work = _by_their_amounts(ranks, amounts)
    known = np.isfinite(work).all(axis=0)
    weights = np.array([stands_for(int(each)) for each in common[known]], dtype=float)
    is_enough = len(weights) >= thresholds.IMBALANCE_MIN_STEPS
    return _Steps(ranks, work[:, known], amounts[:, known], weights) if is_enough else None


def _by_their_amounts(ranks: list[Rank], amounts: Array) -> Array:
    """On GPUs, by what a token has cost in the steps that the devices timed. NaN if that does not explain them."""
    timed = np.concatenate([rank.work.values for rank in ranks]).astype(float)
    seconds, sizes = timed[np.isfinite(timed).all(axis=1)].T
    if len(seconds) < _FEWEST_TIMED or _correlation(seconds, sizes) < _PREDICTS:
        return np.full_like(amounts, np.nan)
    return np.asarray(np.polyval(np.polyfit(sizes, seconds, 1), amounts))


def _by_step(steps: _Steps, step_seconds: float) -> Finding | None:
    """A rank that is always the slowest is a straggler, so only what exceeds its mean counts here."""
    gaps = steps.work.max(axis=0) - steps.work.mean(axis=0)
    kept = np.argsort(gaps)[: -max(thresholds.STRAGGLER_HICCUPS, int(len(gaps) * _HICCUP_SHARE))]
    work, weights, amounts = steps.work[:, kept], steps.weights[kept], steps.amounts[:, kept]
    excess = work - work.mean(axis=0)
    error = excess.std(axis=1) * np.sqrt((weights**2).sum()) / weights.sum()
    lasting = max(0.0, float((np.average(excess, axis=1, weights=weights) - 3 * error).max()))
    lost = float(np.average(gaps[kept], weights=weights)) - lasting
    for_cpu, for_peers = (_mean_share(steps.ranks, name) * step_seconds for name in ("cpu_wait", "peer_wait"))
    least = max(thresholds.IMBALANCE_SHARE * step_seconds, thresholds.IMBALANCE_MIN_SECONDS)
    by_amounts = _correlation(excess.ravel(), (amounts - amounts.mean(axis=0)).ravel()) > _EXPLAINS
    if lost - for_cpu * (not by_amounts) <= least or for_peers < thresholds.STRAGGLER_PEER_WAIT * lost:
        return None
    slowest, mean = (float(np.average(each, weights=weights)) for each in (work.max(axis=0), work.mean(axis=0)))
    evidence = [
        f"The slowest rank of each step works for {short_duration(slowest)}, and the mean rank for "
        f"{short_duration(mean)}. Which rank is slowest changes, so no machine is at fault"
    ]
    unit = "samples" if steps.ranks[0].latest.tokens is None else "tokens"
    if by_amounts:
        most, usual = (number(np.average(each, weights=weights)) for each in (amounts.max(0), amounts.mean(0)))
        evidence.append(
            f"The work follows the {unit}: the largest batch of a step has {most}, and the mean one {usual}"
        )
        cause, advice = (
            "uneven batches",
            f"Give the ranks equally many {unit}: pack sequences, or group them by length.",
        )
    else:
        evidence.append(
            f"Their {unit} don't explain that" if np.isfinite(amounts).all() else "Their batches' sizes are unknown"
        )
        cause, advice = (
            "uneven work",
            "Look for batches that take longer to load, pad or route, and for garbage collection.",
        )
    gain = min(1.0, lost / step_seconds)
    return Finding(
        f"Imbalanced: {cause} keep{'s' * (not by_amounts)} ranks idle for {share(gain)} of a step",
        evidence,
        advice,
        gain=gain,
    )


def _stage_work(run: RecordedRun) -> dict[int, float]:
    """Each stage's seconds a step in its passes, by its quickest replica. Empty unless all are known."""
    found: dict[int, float] = {}
    for rank in run.ranks:
        stage, column = rank.info(catalog.ROLE_PIPELINE), rank.windows.column
        if type(stage) is int and column("backward").sum() > 0:
            seconds = float((column("forward") + column("backward")).sum() / column("steps").sum())
            found[stage] = min(found.get(stage, seconds), seconds)
    return found if len(found) == run.lead.info(catalog.PIPELINE_SIZE) and _micro_batches(run) else {}


def _micro_batches(run: RecordedRun) -> int:
    return (run.lead.reading and run.lead.reading.micro_batches) or 0


def _by_stage(run: RecordedRun, step_seconds: float) -> Finding | None:
    """With m micro-batches, a step takes the heaviest stage's work and 1/m of the others'."""
    if len(stages := _stage_work(run)) < 2:
        return None
    heaviest, lightest = (choose(stages, key=stages.__getitem__) for choose in (max, min))
    most = stages[heaviest]
    lost = (1 - 1 / _micro_batches(run)) * (most - sum(stages.values()) / len(stages))
    if lost <= max(thresholds.IMBALANCE_SHARE * step_seconds, thresholds.IMBALANCE_MIN_SECONDS):
        return None
    evidence = [
        f"Stage {heaviest} works for {short_duration(most)} in a step of {short_duration(step_seconds)}, "
        f"and stage {lightest} for {short_duration(stages[lightest])}"
    ]
    flops = {rank.info(catalog.ROLE_PIPELINE): rank.latest.flops for rank in run.ranks}
    if (heavy := flops[heaviest]) and (light := flops[lightest]):
        doubt = ", so its time goes to other operators, or its device is slower" * (heavy < 1.1 * light)
        evidence.append(f"Stage {heaviest} has {number(heavy / light)} times the FLOPs of stage {lightest}{doubt}")
    gain = min(1.0, lost / step_seconds)
    headline = f"Imbalanced: unequal pipeline stages cost {share(gain)} of a step"
    return Finding(headline, evidence, f"Move layers from stage {heaviest} to lighter stages.", gain=gain)


def _mean_share(ranks: list[Rank], column: str) -> float:
    return float(np.mean([(total[0] / total[1] if (total := rank.windows.total(column)) else 0.0) for rank in ranks]))


def _correlation(one: Array, other: Array) -> float:
    """0 where either is unknown, or does not vary."""
    return float(np.corrcoef(one, other)[0, 1]) if one.std() > 0 and other.std() > 0 else 0.0
