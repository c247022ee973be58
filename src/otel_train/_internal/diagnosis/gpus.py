"""Checks for GPUs: one that is slower than its peers at the same work, and the faults that the driver reported."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from otel_train._internal.core.health.anomalies import gpu_fault_in_words
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.util.wording import duration

_WINDOWS_IN_PART = 10  # that have samples
_WINDOWS_IN_SPELL, _MAX_SPELLS = 24, 8
_SHOWN_FAULTS = 6
_BROKEN_ADVICE = "Take that GPU out of use, and read dmesg on its host. Resume from a checkpoint older than the fault."
_THROTTLED_ADVICE = "Have that host's cooling and power supply checked, or move the job."


class SlowGpu(NamedTuple):
    rank: Rank
    kind: str  # of work
    ratio: float  # to its peers' time
    steps: tuple[int, int] | None  # the first and the last, where it is only a part of the run


class Speeds:
    """The GPUs of ranks that have one role. deploy/prometheus/templates/stragglers.yml.j2 has the same rule."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks
        shared = Counter(key for rank in ranks for key in rank.windows.gpu_work)
        untils = [np.unique([at for ends, _ in rank.windows.gpu_work.values() for at in ends]) for rank in ranks]
        self.ends = np.unique(np.concatenate(untils))
        # A rank samples steps of its own choosing, so a part of the run needs enough windows of every rank.
        fewest = min((each for each in untils if len(each)), key=len, default=self.ends)
        cuts = np.searchsorted(self.ends, fewest[_WINDOWS_IN_PART : 1 - _WINDOWS_IN_PART : _WINDOWS_IN_PART]).tolist()
        self._parts = list(map(slice, [0, *cuts], [*cuts, len(self.ends)]))
        self._times = {key: self._table(key) for key, count in shared.items() if count > 1}
        self._whole = self._ratios(slice(None))

    def ratios(self) -> Array:
        """Each rank's time over its peers' in the whole run, for the kind of work at which it is slowest; or NaN."""
        slowest: Array = np.fmax.reduce([np.full(len(self._ranks), np.nan), *self._whole.values()])
        return slowest

    def slow(self) -> list[SlowGpu]:
        worst: dict[int, SlowGpu] = {}
        limit = 1 + thresholds.SLOW_GPU_SHARE
        in_parts = [self._ratios(part) for part in self._parts]
        for kind, whole in self._whole.items():
            parts = np.array([each[kind] for each in in_parts]).T
            for row in np.flatnonzero((whole > limit) | (np.count_nonzero(parts > limit, axis=1) > 1)).tolist():
                found = self._in_a_part(row, kind, parts[row])
                if found is None and whole[row] > limit:
                    found = SlowGpu(self._ranks[row], kind, float(whole[row]), None)
                if found and found.ratio > worst.setdefault(row, found).ratio:
                    worst[row] = found
        for kind in self._whole:
            worst = dict(self._in_long_spells(kind)) | worst
        return list(worst.values())

    def _in_long_spells(self, kind: str) -> Iterator[tuple[int, SlowGpu]]:
        """For times that are too noisy to judge a part by, in a run that was slow for only a part of its steps."""
        limit, excess = thresholds.SLOW_GPU_SHARE, self.excess(kind)
        sums = np.cumsum(np.nan_to_num(np.minimum(excess, 3 * limit) - limit / 2), axis=1)
        sums = np.concatenate([np.zeros((len(sums), 1)), sums], axis=1)
        gains = sums - np.minimum.accumulate(sums, axis=1)
        for row in np.argsort(-gains.max(axis=1))[:_MAX_SPELLS].tolist():
            end = int(np.argmax(gains[row]))
            spell = slice(int(np.argmin(sums[row, : end + 1])), end)
            if len(own := excess[row, spell][np.isfinite(excess[row, spell])]) < _WINDOWS_IN_SPELL:
                continue
            ratio, error = float(self._ratios(spell)[kind][row]), own.std() * (2 / len(own)) ** 0.5
            if ratio - 1 > max(limit, thresholds.STRAGGLER_NOISE_FACTOR * error):
                first, last = (self._ranks[row].start_step + int(each) for each in self.ends[spell][[0, -1]])
                yield row, SlowGpu(self._ranks[row], kind, ratio, (first, last))

    def excess(self, kind: str) -> Array:
        """By rank and window: the share by which its time for that kind of work is over the baseline's usual time."""
        own, usual = np.zeros((2, len(self._ranks), len(self.ends)))
        for table in (table for key, table in self._times.items() if key.partition(" ")[0] == kind):
            known = np.isfinite(table)
            medians = np.sort(np.nanmedian(table[known.any(axis=1)], axis=1))
            own += np.nan_to_num(table)
            usual += known * medians[int((len(medians) - 1) * thresholds.STRAGGLER_BASELINE)]
        excess: Array = own / np.where(usual > 0, usual, np.nan) - 1
        return excess

    def _in_a_part(self, row: int, kind: str, ratios: Array) -> SlowGpu | None:
        """The longest run of slow parts, if there are two or more. One that could not be judged does not end it."""
        runs: list[list[int]] = [[]]
        for part in np.flatnonzero(np.isfinite(ratios)).tolist():
            if ratios[part] > 1 + thresholds.SLOW_GPU_SHARE:
                runs[-1].append(part)
            else:
                runs.append([])
        if len(longest := max(runs, key=len)) < 2:
            return None
        rank, ends = self._ranks[row], self.ends[self._parts[longest[0]].start : self._parts[longest[-1]].stop]
        steps = rank.start_step + int(ends[0]), rank.start_step + int(ends[-1])
        return SlowGpu(rank, kind, float(np.median(ratios[longest])), steps if len(runs) > 1 else None)

    def _table(self, key: str) -> Array:
        table = np.full((len(self._ranks), len(self.ends)), np.nan)
        for row, rank in enumerate(self._ranks):
            if key in rank.windows.gpu_work:
                ends, seconds = rank.windows.gpu_work[key]
                table[row, np.searchsorted(self.ends, ends)] = seconds
        return table

    def _ratios(self, windows: slice) -> dict[str, Array]:
        """For each kind of work, each rank's time over the baseline's, for the work that both have. NaN with none."""
        sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros((2, len(self._ranks))))
        for key, table in self._times.items():
            usual, total = _usual(table[:, windows]), sums[key.partition(" ")[0]]
            if (count := np.count_nonzero(known := np.isfinite(usual))) > 1:
                total[0, known] += usual[known]
                total[1, known] += np.sort(usual)[int((count - 1) * thresholds.STRAGGLER_BASELINE)]
        return {kind: own / np.where(baseline > 0, baseline, np.nan) for kind, (own, baseline) in sums.items()}


def _usual(table: Array) -> Array:
    """Each row's usual time, as in `core/figures/gpu_speed.py`. NaN where its times are too few or unsteady."""
    ordered, counts, rows = np.sort(table), np.count_nonzero(np.isfinite(table), axis=1), np.arange(len(table))
    quarter = np.maximum(counts - 1, 0) // 4
    low, high = ordered[rows, quarter], ordered[rows, counts - 1 - quarter]
    spread = np.minimum(thresholds.SLOW_GPU_SPREAD, thresholds.SLOW_GPU_SPREAD_A_SAMPLE * counts)
    is_steady = (counts >= thresholds.SLOW_GPU_MIN_SAMPLES) & (high <= (1 + spread) * low)
    kept = np.maximum(counts - quarter, 1)
    return np.where(is_steady, np.cumsum(ordered, axis=1)[rows, kept - 1] / kept, np.nan)


class _Fault(NamedTuple):
    rank: Rank
    gpu: str
    kind: str  # of `catalog.GPU_FAULTS`
    detail: str | None  # the Xid, or the reason for throttling
    step: int | None  # None, as is the time, where only the rank's last reading shows it
    time: float | None
    lasted: float = 0.0  # at least, for throttling. The next event would have come at twice that

    def __str__(self) -> str:
        text = f"Rank {self.rank.number}'s {gpu_fault_in_words(self.gpu, self.kind, self.detail)}"
        text += f" for at least {duration(self.lasted)}" * bool(self.lasted)
        return text if self.step is None else f"{text}, seen after step {self.step:,}"

    def overlaps(self, start: float, end: float) -> bool:
        time = self.rank.elapsed if self.time is None else self.time
        return time - self.lasted <= end and time + self.lasted >= start


def gpu_fault(run: RecordedRun) -> Finding | None:
    faults = [fault for rank in run.ranks for fault in _that_mattered(rank)]
    if not faults:
        return None
    faults.sort(key=lambda each: (catalog.GPU_FAULTS.index(each.kind), each.rank.number))
    first, ranks = faults[0], list(dict.fromkeys(each.rank for each in faults))
    evidence = _in_words(faults)
    advice = _THROTTLED_ADVICE if first.kind == "throttled" else _BROKEN_ADVICE
    headline = f"GPU fault: {gpu_fault_in_words(first.gpu, first.kind, first.detail)}"
    # Ranks whose model was not seen watch all the GPUs of their host, and any of them may be the one that uses it.
    watchers = Counter(gpu.id for rank in run.ranks if rank.reading for gpu in rank.reading.gpus)
    if not (own := [rank for rank in ranks if any(f.rank is rank and watchers[f.gpu] < 2 for f in faults)]):
        hosts = sorted({rank.header.host for rank in ranks})
        return Finding(f"{headline}, on {hosts[0]}", evidence, advice, step=first.step, host=hosts[0], hosts=hosts)
    headline = f"GPU faults on {rank_and_host(*own)}" if own[1:] else f"{headline}, on {rank_and_host(*own)}"
    return blame(own, headline, evidence, advice, step=first.step)


def why_unchecked(run: RecordedRun) -> str | None:
    if all(rank.reading and rank.reading.gpus for rank in run.ranks):
        return None
    return "a rank's GPU was not read" if any(r.reading and r.reading.gpus for r in run.ranks) else "no GPU was read"


def before_the_end(run: RecordedRun, _: Finding) -> list[str]:
    """Evidence for a run that has died or hangs: the faults since shortly before each rank's last progress."""
    faults = []
    for rank in run.ranks:
        since = rank.latest.time - rank.latest.idle - thresholds.RECENT_MINUTES * 60
        faults += [each for each in _faults(rank) if each.overlaps(since, np.inf)]
    return _in_words(sorted(faults, key=lambda each: catalog.GPU_FAULTS.index(each.kind)))


def while_slow(run: RecordedRun, straggler: Finding) -> list[str]:
    """Evidence for a straggler: its own faults during its slow steps."""
    faults = []
    for rank in (rank for rank in run.ranks if rank.number in straggler.ranks):
        start, end = 0.0, np.inf
        if straggler.step is not None and straggler.last_step is not None:
            start, end = np.interp([straggler.step, straggler.last_step], rank.column("step"), rank.column("time"))
        faults += [each for each in _faults(rank) if each.overlaps(start, end)]
    return _in_words(faults)


def _in_words(faults: list[_Fault]) -> list[str]:
    """One line for each GPU's kind of fault: the longest, or else the first."""
    distinct: dict[object, _Fault] = {}
    for each in faults:
        if each.lasted > distinct.setdefault(key := (each.gpu, each.kind, each.detail), each).lasted:
            distinct[key] = each
    more = len(distinct) - _SHOWN_FAULTS
    return [*map(str, list(distinct.values())[:_SHOWN_FAULTS]), *[f"And {more:,} more GPU faults"] * (more > 0)]


def _that_mattered(rank: Rank) -> list[_Fault]:
    faults = _faults(rank)
    throttled = sum(each.lasted for each in faults)
    is_long = throttled >= min(thresholds.THROTTLED_SHARE * rank.elapsed, thresholds.THROTTLED_LONG_SECONDS)
    return [each for each in faults if each.kind != "throttled" or (is_long and each.lasted)]


def _faults(rank: Rank) -> list[_Fault]:
    faults: list[_Fault] = []
    throttled: dict[str, int] = {}  # the place of each GPU's latest
    for event in rank.events(catalog.GPU_FAULT_EVENT):
        told = event.attributes.get
        gpu, kind, lasted = str(told(catalog.HW_ID)), told(catalog.GPU_FAULT), told(catalog.THROTTLE_DURATION)
        if not isinstance(kind, str) or kind not in catalog.GPU_FAULTS:
            continue
        detail = told(catalog.XID) or told(catalog.THROTTLE_REASON)
        seconds = float(lasted) if isinstance(lasted, int | float) and 0 < lasted < 1e9 else 0.0
        fault = _Fault(rank, gpu, kind, str(detail) if detail else None, event.step, event.time, seconds)
        before = faults[throttled[gpu]] if kind == "throttled" and gpu in throttled else None
        if before and event.time - seconds < (before.time or 0.0):  # the same spell, which has gone on
            faults[throttled[gpu]] = fault._replace(step=before.step)
        else:
            throttled.update({gpu: len(faults)} if kind == "throttled" else {})
            faults.append(fault)
    known = {(each.gpu, each.kind) for each in faults}
    return faults + [each for each in _in_last_reading(rank) if (each.gpu, each.kind) not in known]


def _in_last_reading(rank: Rank) -> Iterator[_Fault]:
    """A fault that ends the run may be read only as the run closes, too late for an event."""
    for gpu in rank.reading.gpus if rank.reading else ():
        for name, value, attributes in gpu.points:
            xid, reason = str(attributes.get(catalog.XID)), attributes.get(catalog.THROTTLE_REASON)
            if not value:
                continue
            if name == catalog.HW_STATUS.name and attributes.get(catalog.HW_STATE) == "failed":
                yield _Fault(rank, gpu.id, "lost", None, None, None)
            elif name == catalog.HW_ERRORS.name and attributes.get(catalog.ERROR_TYPE) == "uncorrected":
                yield _Fault(rank, gpu.id, "uncorrected_error", None, None, None)
            elif name == catalog.GPU_XID_ERRORS.name and xid not in map(str, thresholds.HARMLESS_XIDS):
                yield _Fault(rank, gpu.id, "xid", xid, None, None)
            elif name == catalog.GPU_THROTTLED.name and reason != "power":
                yield _Fault(rank, gpu.id, "throttled", str(reason), None, None)
