"""Checks for ranks that hold the others up. All ranks' steps are equally long, so it shows only in their own work."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from otel_train._internal.core.figures.recent_work import peer_group
from otel_train._internal.diagnosis.findings import Finding, blame, in_common, rank_and_host
from otel_train._internal.diagnosis.gpus import SlowGpu, Speeds
from otel_train._internal.diagnosis.speed import hot_lines
from otel_train._internal.diagnosis.speed.slowness import MeanStep, mean_steps
from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.records.windows import COLUMNS
from otel_train._internal.schema import catalog, phases, thresholds
from otel_train._internal.util.wording import share, short_duration

_SHOWN_RANKS = 4
_ON_DEVICE = "Check whether its batches are longer, or its GPU is throttled or shared. If not, try without that host."
_ADVICE = {
    "data": "Look at that rank's shard, its loader's workers and its host's disk and network.",
    "compilation": "Look for shapes or values that only this rank's batches have, and that make it compile again.",
    "other": "Look for work that only this rank does in each step, such as logging or a wait for a prefetching thread.",
}
_SLOW_GPU = "Check whether that GPU is throttled, power-limited or shared. If not, try without it."
_WORK_IN_WORDS = {"layer": "matrix layers", "graph": "compiled graphs", "optimizer": "optimizer update"}
_STEADY_WINDOWS, _STEADY_SHARE = 12, 0.9  # chance does not make a rank slow in that share of so many
_FEW_CHANGES = 16
_MAX_GAIN = 3.0  # times the limit: so that one very slow window does not outweigh a long stretch


class _Slow(NamedTuple):
    rank: Rank
    phase: str | None  # None for a slow GPU, which is a little slow in every phase
    seconds: float  # a step, in that phase; for a slow GPU, relative to its peers' time for its `work`
    usual: float
    share: float  # of a step, that it loses in all
    steps: tuple[int, int] | None = None  # the first and the last, where it is only a part of the run
    work: str = ""


def straggler(run: RecordedRun) -> Finding | None:
    means, slow = {step.rank: step for step in mean_steps(run)}, []
    for peers in comparable(run):
        table = _Table(peers)
        if table.has_every_wait:
            slow += table.by_own_work()
            continue
        in_phases = (
            table.by_wait_free_work()
            or _by_phase([means[rank] for rank in peers if rank in means], table)
            or table.by_phase()
        )
        if on_gpus := {each.rank: _for_its_gpu(each) for each in Speeds(peers).slow()}:
            # Outside `data`, the others may only be waiting for those GPUs.
            in_phases = [each for each in in_phases if each.phase == "data"]
        slow += (on_gpus | {each.rank: each for each in in_phases}).values()
    if not slow:
        return None
    slow.sort(key=lambda each: -each.share)
    ranks, phase = [each.rank for each in slow], in_common(each.phase for each in slow)
    evidence = [_evidence(each, len(slow) > 1) for each in slow[:_SHOWN_RANKS]]
    if len(slow) > max(2, thresholds.STRAGGLER_MAX_RANKS * len(run.ranks)) and phase != "data":
        quick = ranks_in_words(set(run.ranks) - set(ranks))
        headline = f"Uneven work: most ranks take longer than {quick}"
        return Finding(headline, evidence, "Check that this is intended.", gain=_gain(slow[0], means))
    if rest := ranks[_SHOWN_RANKS:]:
        evidence.append(f"Also slow: {ranks_in_words(rest)}")
    how = ("are slow" if slow[1:] else "is slow") + f" in phase {phase}" * bool(phase)
    if not any(each.phase for each in slow):
        how = "have slow GPUs" if slow[1:] else "has a slow GPU"
    headline = f"Straggler: {rank_and_host(*ranks)} {how}"
    first = last = None
    if all(each.steps for each in slow):
        first, last = min(e.steps[0] for e in slow if e.steps), max(e.steps[1] for e in slow if e.steps)
        headline += f", from about step {first:,} to {last:,}"
    advice = _ADVICE.get(slow[0].phase, _ON_DEVICE) if slow[0].phase else _SLOW_GPU
    if location := _own_line(slow[0], next((rank for rank in run.ranks if rank not in ranks), None)):
        evidence.append(f"Much of rank {slow[0].rank.number}'s extra time is at {location}")
    details = {"phase": phase, "step": first, "last_step": last, "location": location}
    return blame(ranks, headline, evidence, advice, gain=max(_gain(each, means) for each in slow), **details)


def _gain(slow: _Slow, means: dict[Rank, MeanStep]) -> float:
    """Of the whole run, if the rank has recovered."""
    rank = slow.rank
    if slow.steps is None or rank not in means or rank.latest.step - slow.steps[1] <= 0.1 * rank.latest.steps:
        return min(1.0, slow.share)
    during = rank.windows.between(slow.steps[0] - rank.start_step, slow.steps[1] - rank.start_step)
    return slow.share * float(during.column("seconds").sum() / max(rank.windows.column("seconds").sum(), 1e-9))


def _own_line(slow: _Slow, quick: Rank | None) -> str | None:
    if quick is None or slow.phase not in ("data", "other", "rollout"):
        return None
    since, until = (each - slow.rank.start_step for each in slow.steps or (slow.rank.start_step, 2**62))
    found = hot_lines.most_above(hot_lines.of_rank(slow.rank, since, until), hot_lines.of_rank(quick, since, until))
    return str(found[0]) if found and found[1] > slow.share / 2 else None


def why_unchecked(run: RecordedRun) -> str | None:
    if run.world_size == 1:
        return "it has one rank"
    if sum(map(len, groups := comparable(run))) < len(run.ranks) or len(run.ranks) < 2:
        return "a rank has no peer with the same role to be compared with"
    tables = [_Table(peers) for peers in groups]
    if not mean_steps(run) or any(table.has_every_wait and not table.is_long_enough for table in tables):
        return "it has too few steps"
    if any(rank.reading and rank.reading.accelerated for rank in run.ranks) and slowest_gpu(run) is None:
        return "its GPUs' speeds could not all be compared, and its waits for peers were not all timed"
    if not all(table.has_every_wait for table in tables):
        return "its waits for peers were not all timed, so a rank that is slow in backward or optimizer may be missed"
    return None


def slowest_gpu(run: RecordedRun) -> float | None:
    """Its time for the same work, over its peers'. None unless every rank's GPU was compared."""
    if not all(rank.windows.gpu_work for rank in run.ranks):
        return None
    ratios = [ratio for peers in comparable(run) for ratio in Speeds(peers).ratios() if np.isfinite(ratio)]
    return float(max(ratios)) if len(ratios) == len(run.ranks) else None


def _for_its_gpu(gpu: SlowGpu) -> _Slow:
    return _Slow(gpu.rank, None, gpu.ratio, 1.0, 1 - 1 / gpu.ratio, gpu.steps, gpu.kind)


def comparable(run: RecordedRun) -> list[list[Rank]]:
    alike: defaultdict[str, list[Rank]] = defaultdict(list)
    for rank in run.ranks:
        tensor_group = None if rank.info(catalog.ROLE_TENSOR) is None else rank.info(catalog.ROLE_DATA)
        roles = rank.info(catalog.ROLE_PIPELINE), tensor_group, rank.info(catalog.PARAMETERS)
        point_to_point = rank.reading is not None and rank.reading.point_to_point
        replica_group = rank.replicas[-1].group if rank.replicas else None
        alike[peer_group(rank.number, *roles, point_to_point, replica_group)].append(rank)
    return [peers for peers in alike.values() if len(peers) > 1]


class _Table:
    """The windows that all of these ranks have."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._ranks = ranks
        edges = functools.reduce(np.intersect1d, (rank.windows.column("until") for rank in ranks))
        rows = [
            rank.windows.rows[np.intersect1d(rank.windows.column("until"), edges, return_indices=True)[1]]
            for rank in ranks
        ]
        cube = np.array(rows).reshape(len(ranks), len(edges), len(COLUMNS))
        del rows  # for many ranks, each copy takes tens of MB
        cube = cube[:, np.ptp(cube[:, :, COLUMNS.index("steps")], axis=0) == 0]  # a lost line leaves no false sum
        self._has_waits = cube.size > 0 and bool(np.isfinite(cube[:, -1, COLUMNS.index("peer_wait")]).all())
        self._of = dict(zip(COLUMNS, np.moveaxis(np.nan_to_num(cube, copy=False), 2, 0), strict=True))
        self._own = self._of["seconds"] - self._of["peer_wait"]
        self._of["other"] = self._own - sum(self._of[phase] for phase in phases.IN_STEP)
        # The rank that saves or evaluates leaves that out of its steps, and the others wait for it in theirs.
        self._seconds, self._steps = np.maximum(self._of["seconds"].min(axis=0), 1e-9), self._of["steps"][0]
        self.has_every_wait = self._has_waits and not any(rank.reading and rank.reading.accelerated for rank in ranks)
        self.is_long_enough = (
            len(self._steps) >= thresholds.STRAGGLER_MIN_WINDOWS and self._steps.sum() >= thresholds.STRAGGLER_MIN_STEPS
        )

    def by_own_work(self) -> list[_Slow]:
        """Each step less its waits, in whichever phase."""
        found, quick, waits = [], quick_rows(self._own), self._of["peer_wait"]
        for stretch in self._stretches(self._own, thresholds.STRAGGLER_TIMED_SHARE):
            waited = np.median(waits[quick, stretch.windows], axis=0).sum() - waits[stretch.row, stretch.windows].sum()
            if waited > thresholds.STRAGGLER_PEER_WAIT * stretch.lost:
                in_phases = (self._slow(stretch, phase, quick) for phase in (*phases.IN_STEP, "other"))
                found.append(max(in_phases, key=lambda each: each.seconds - each.usual))
        return found

    def by_wait_free_work(self) -> list[_Slow]:
        """On GPUs, the phases that hold no collective on any of these ranks are their own work."""
        said = [rank.reading.wait_free if rank.reading else [] for rank in self._ranks]
        if not (free := [phase for phase in (*phases.IN_STEP, "other") if all(phase in each for each in said)]):
            return []
        own = self._of["data"] + sum(self._of[phase] for phase in free)
        found, quick = [], quick_rows(own)
        for stretch in self._stretches(own, thresholds.STRAGGLER_TIMED_SHARE):
            slowest = max((self._slow(stretch, phase, quick) for phase in free), key=lambda e: e.seconds - e.usual)
            excess = (slowest.seconds - slowest.usual) * self._steps[stretch.windows].sum()
            # An excess that is mostly in `data` is left to the rule for that phase.
            if excess > stretch.lost / 2 and not self._is_sampling_error(free[0], stretch):
                found.append(slowest)
        return found

    def by_phase(self) -> list[_Slow]:
        """Where a phase may hide a wait: the first phase in which a few ranks are slow."""
        for phase in ("data", "forward", *("backward", "optimizer", "other") * self._has_waits):
            stretches = self._stretches(self._of[phase], thresholds.STRAGGLER_SHARE)
            stretches = [each for each in stretches if not self._is_sampling_error(phase, each)]
            if stretches := [each for each in stretches if phase == "data" or self._is_own_work(phase, each)]:
                return [self._slow(each, phase, quick_rows(self._of[phase])) for each in stretches]
        return []

    def _is_own_work(self, phase: str, stretch: Stretch) -> bool:
        """Whether the excess is no wait: few ranks share it, and where DDP's wait is timed, the others wait for it."""
        least, ranks = thresholds.STRAGGLER_PEER_WAIT * stretch.lost, len(self._ranks)
        seconds = self._of[phase][:, stretch.windows].sum(axis=1)
        alike = int(np.count_nonzero(seconds > seconds[stretch.row] - least))
        # Of two ranks, one can't be waiting for the other while that one's wait for it is timed.
        if alike >= ranks / 2 + (phase != "forward" or (ranks == 2 and self._has_waits)) / 2:
            return False
        # After backward, a delay is waited for in the next forward pass if DDP broadcasts buffers there.
        waits = self._of["peer_wait"] + self._of["forward"] * (phase in ("optimizer", "other"))
        waited = waits[:, stretch.windows].sum(axis=1)
        return not self._has_waits or bool(np.sort(waited)[ranks // 2] - waited[stretch.row] > least)

    def may_be_chance(self, rank: Rank, phase: str, excess: float) -> bool:
        """For an excess in each step of the whole run. The first release's records have no windows to tell by."""
        if not any(each.windows.are_recorded for each in self._ranks):
            return False
        if not self.is_long_enough:
            return True
        own = self._of[phase]
        stretch = Stretch(self._ranks.index(rank), slice(None), excess * float(self._steps.sum()))
        excesses = own[stretch.row] - np.median(own[quick_rows(own)], axis=0)
        # One long step is no straggler. A host that runs ahead even has it as `other`, until it has waited for it too.
        kept = np.argsort(excesses)[: -thresholds.STRAGGLER_HICCUPS]
        if excesses[kept].sum() < excess * self._steps[kept].sum() / 2:
            return True
        is_luck = _is_luck(_changes(own, self._steps), stretch.row, excesses, self._steps, stretch.lost)
        return is_luck or self._is_sampling_error(phase, stretch)

    def _is_sampling_error(self, phase: str, stretch: Stretch) -> bool:
        """On a GPU the phases come from a few timed steps, in which one rank may have had the long batches."""
        timed = self._of["timed_steps"]
        if phase == "data" or not timed.any():
            return False
        jitters = [
            np.median(own[count > 0]) for own, count in zip(self._of["jitter"], timed, strict=True) if count.any()
        ]
        error = float(np.sqrt(np.mean(np.square(jitters)) / max(1.0, timed[stretch.row, stretch.windows].sum())))
        is_few = timed[stretch.row].sum() < thresholds.SLOW_GPU_MIN_SAMPLES
        steps = float(self._steps[stretch.windows].sum())
        return bool(is_few) or stretch.lost <= thresholds.STRAGGLER_NOISE_FACTOR * error * steps

    def _stretches(self, own: Array, limit: float) -> list[Stretch]:
        return (
            slow_stretches(own, self._of["cpu_wait"], self._seconds, self._steps, limit) if self.is_long_enough else []
        )

    def _slow(self, stretch: Stretch, phase: str, quick: list[int]) -> _Slow:
        rank, windows, work = self._ranks[stretch.row], stretch.windows, self._of[phase]
        until, steps = self._of["until"][0, windows], self._steps[windows]
        span = rank.start_step + int(until[0] - steps[0]) + 1, rank.start_step + int(until[-1])
        return _Slow(
            rank,
            phase,
            float(work[stretch.row, windows].sum() / steps.sum()),
            float(np.median(work[quick, windows], axis=0).sum() / steps.sum()),
            min(1.0, stretch.lost / float(self._seconds[windows].sum())),
            None if steps.sum() > 0.9 * self._steps.sum() else span,
        )


def _by_phase(means: list[MeanStep], table: _Table) -> list[_Slow]:
    """For ranks that can't tell work from waiting, over the whole run.

    deploy/prometheus/templates/recording_rules.yml.j2 has this rule in PromQL, and a test holds the two together.
    """
    if len(means) < 2:
        return []
    median_backward = sorted(step.phases["backward"] for step in means)[len(means) // 2]
    longest_pause = max(step.paused for step in means)
    for phase in thresholds.STRAGGLER_PHASES:
        baseline = sorted(step.phases[phase] for step in means)[int((len(means) - 1) * thresholds.STRAGGLER_BASELINE)]
        slow = []
        for step in means:
            seconds = step.phases[phase]
            excess = seconds - baseline
            if phase != "data":  # it may be waiting for another rank's checkpoint or evaluation
                excess -= longest_pause - step.paused
            peers_wait = median_backward - step.phases["backward"] > thresholds.STRAGGLER_PEER_WAIT * excess
            limit = max(thresholds.STRAGGLER_SHARE * step.seconds, thresholds.STRAGGLER_MIN_SECONDS)
            if excess > limit and (phase == "data" or peers_wait) and not table.may_be_chance(step.rank, phase, excess):
                slow.append(_Slow(step.rank, phase, seconds, baseline, (seconds - baseline) / step.seconds))
        if slow and (phase == "data" or len(slow) <= thresholds.STRAGGLER_MAX_RANKS * len(means)):
            return slow
    return []


def _evidence(slow: _Slow, one_of_several: bool) -> str:
    during = ", from about step {:,} to {:,}".format(*slow.steps) if slow.steps and one_of_several else ""
    if slow.phase is None:
        times = f"{share(slow.seconds - 1)} longer than its peers' for the same {_WORK_IN_WORDS.get(slow.work, 'work')}"
        return f"Rank {slow.rank.number}'s GPU takes {times}; the job loses up to {share(slow.share)} of a step{during}"
    own, usual = (short_duration(max(0.0, seconds)) for seconds in (slow.seconds, slow.usual))
    times = f"{own} a step in {slow.phase}, and its peers {usual}"
    return f"Rank {slow.rank.number} spends {times}; the job loses {share(slow.share)} of a step{during}"


class Stretch(NamedTuple):
    row: int
    windows: slice
    lost: float  # seconds


def quick_rows(own: Array) -> list[int]:
    """The ranks that the others are compared with. They are still healthy when many are slow."""
    return [int(row) for row in np.argsort(own.sum(axis=1))[: max(1, int(len(own) * thresholds.STRAGGLER_BASELINE))]]


def slow_stretches(own: Array, cpu_wait: Array, seconds: Array, steps: Array, limit: float) -> list[Stretch]:
    """`seconds` and `steps` are the windows' own. `limit` is the share of those seconds that counts as slow."""
    quick = quick_rows(own)
    # On a crowded machine the scheduler favours some ranks. That is the machine's fault, and has a check of its own.
    unfair = np.maximum(cpu_wait - np.median(cpu_wait[quick], axis=0), 0)
    excess = own - np.median(own[quick], axis=0) - unfair
    changes = _changes(own, steps)
    noise = thresholds.MAD_TO_SIGMA * float(np.median(changes[quick]))
    weights = np.minimum(seconds, 5 * np.median(seconds / steps) * steps)
    gains = (np.minimum(excess / seconds, _MAX_GAIN * limit) - limit / 2) * weights
    sums = np.concatenate([np.zeros((len(own), 1)), np.cumsum(gains, axis=1)], axis=1)
    ends = np.argmax(sums - np.minimum.accumulate(sums, axis=1), axis=1)
    found = []
    for row, end in enumerate(ends.tolist()):
        windows = slice(int(np.argmin(sums[row, : end + 1])), end)
        if end - windows.start < thresholds.STRAGGLER_MIN_WINDOWS:
            continue
        kept = windows.start + np.argsort(excess[row, windows])[: -thresholds.STRAGGLER_HICCUPS]
        lost, count = float(excess[row, kept].sum()), float(steps[kept].sum())
        least = max(
            limit * seconds[kept].sum(),
            thresholds.STRAGGLER_MIN_SECONDS * count,
            thresholds.STRAGGLER_NOISE_FACTOR * noise * count**0.5,
            thresholds.STRAGGLER_MIN_LOST_SECONDS * (steps[windows].sum() < 0.75 * steps.sum()),
        )
        if lost > least and not _is_luck(changes, row, excess[row, kept], steps[kept], lost):
            found.append(Stretch(row, windows, float((excess + unfair)[row, windows].sum())))
    return found


def _changes(own: Array, steps: Array) -> Array:
    """From window to window, on the scale of the difference between two ranks' single steps."""
    changes: Array = np.abs(np.diff(own / steps)) * np.sqrt(steps[1:])
    return changes


def _is_luck(changes: Array, row: int, excesses: Array, steps: Array, lost: float) -> bool:
    """Whether the rank may just have had more than its share of long batches, such as the other ranks get too.

    Where those are rare the median change is 0, so this takes the root mean square, less a few hiccups.
    """
    slow_windows = excesses / steps > lost / steps.sum() / 2
    if len(slow_windows) >= _STEADY_WINDOWS and slow_windows.mean() >= _STEADY_SHARE:
        return False
    others = np.sort(np.delete(changes, row, axis=0), axis=None)
    usual = others[: len(others) - min(2 * thresholds.STRAGGLER_HICCUPS, len(others) // 8)]
    # A long batch for one rank is a short one for the rest. And a few changes may understate the spread.
    variance = np.mean(usual**2) * len(changes) / (len(changes) - 1) * (1 + _FEW_CHANGES / len(usual))
    return bool(lost <= thresholds.STRAGGLER_NOISE_FACTOR * np.sqrt(variance * steps.sum()))
