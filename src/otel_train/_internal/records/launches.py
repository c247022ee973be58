"""Which of a folder's files make one run. Their headers decide, since people copy and rename them."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from otel_train._internal.records.lines import Lines, Unreadable, origin
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.schema.record_format import Header

_LATE_SECONDS = 60.0  # a rank that starts so long after another has ended is not its peer
_APART_FACTOR = 5.0
_NAMED_FILES = 4
_MARKS: list[Callable[[Header], Hashable]] = [lambda each: each.group, lambda each: each.job, lambda each: each.name]


class Launch(NamedTuple):
    """The files of one run."""

    header: Header
    files: tuple[Path, ...]  # in order of rank, with any that are known to be unreadable last
    left_out: tuple[str, ...] | None = None  # of the folder's other files, in words. None until all have been seen


class _File:
    def __init__(self, path: Path) -> None:
        lines = Lines(path)
        self.path, self.header, self.size = path, lines.header, lines.size
        self.rank, self.started = self.header.rank, self.header.started
        self.copies: list[_File] = []
        self.doubted: list[_File] = []  # they may be this run's, or another's

    @functools.cached_property
    def ended(self) -> float:
        rank = Rank(self.path, skim=True)
        return rank.started + rank.elapsed

    def overlaps(self, other: _File) -> bool:
        skew = 0 if self.header.host == other.header.host else CLOCK_SKEW_SECONDS
        return max(self.started, other.started) + skew < min(self.ended, other.ended)


def at_a_glance(paths: Sequence[Path]) -> list[Launch]:
    """Where the first and last files agree with each other and with their names, the rest are not opened."""
    if paths and all(re.fullmatch(r"rank-\d+\.jsonl", path.name) for path in paths):
        try:
            ends = [_File(path) for path in dict.fromkeys([paths[0], paths[-1]])]
        except Unreadable:
            return by_headers(paths)
        if all(each.path.stem == f"rank-{each.rank}" for each in ends) and len(_runs(ends)) == 1:
            return [Launch(ends[0].header, tuple(paths))]
    return by_headers(paths)


def by_headers(paths: Sequence[Path]) -> list[Launch]:
    """Oldest first."""
    files, unreadable = [], {}
    for path in paths:
        try:
            files.append(_File(path))
        except Unreadable as error:
            unreadable[path] = error
    if unreadable and not files:
        raise next(iter(unreadable.values()))
    runs = [sorted(run, key=lambda file: file.rank) for run in _runs(_without_copies(files))]
    launches = [
        Launch(run[0].header, (*(file.path for file in run), *unreadable), _left_out(run, runs)) for run in runs
    ]
    return sorted(launches, key=lambda launch: launch.header.started)


def _without_copies(files: list[_File]) -> list[_File]:
    kept = []
    for same in _grouped(files, origin):
        # One from the middle of the run is shorter.
        longest = max(same, key=lambda file: (file.header.begun_again or 0, file.size))
        longest.copies = [file for file in same if file is not longest]
        kept.append(longest)
    return kept


def _runs(files: list[_File]) -> list[list[_File]]:
    runs = []
    for same_id in _grouped(files, lambda header: header.run_id):
        # Ranks that were told no world size each take themselves for the last.
        sized = any(file.header.world_size > file.rank + 1 for file in same_id)
        for same_size in _grouped(same_id, lambda header: header.world_size) if sized else [same_id]:
            runs += _by_marks(same_size)
    return runs


def _by_marks(files: list[_File]) -> list[list[_File]]:
    """Where a rank comes twice, whatever differs between the two may tell the other ranks apart too."""
    by_rank = _grouped(files, lambda header: header.rank)
    for mark in _MARKS:
        differs = any(len(_grouped(twins, mark)) > 1 for twins in by_rank)
        if differs and all(mark(file.header) is not None for file in files):
            return [run for part in _grouped(files, mark) for run in _by_marks(part)]
    return _by_time(files)


def _by_time(files: list[_File]) -> list[list[_File]]:
    """A rank that comes again begins a new launch."""
    launches: list[dict[int, _File]] = [{}]
    for file in sorted(files, key=lambda each: each.started):
        current = launches[-1]
        if (before := current.get(file.rank)) is not None:
            # Ranks that left no file in the launch before may already have begun this one.
            late = [rank for rank, other in current.items() if other.started > before.ended and rank != file.rank]
            launches.append({rank: current.pop(rank) for rank in late})
        elif current and _comes_too_late(file, next(iter(current.values()))):
            launches.append({})
        launches[-1][file.rank] = file
    stretches: list[list[list[_File]]] = []  # of launches that were going on at once
    for run in (list(launch.values()) for launch in launches if launch):
        if stretches and stretches[-1][-1][0].overlaps(run[0]):
            stretches[-1].append(run)
        else:
            stretches.append([run])
    return [run for together in stretches for run in _only_what_is_certain(together)]


def _comes_too_late(file: _File, first: _File) -> bool:
    groups = {file.header.group, first.header.group}
    comparable = file.header.host == first.header.host or (len(groups) > 1 and None not in groups)  # clocks differ
    return comparable and file.started - first.started > _LATE_SECONDS and file.started - first.ended > _LATE_SECONDS


def _only_what_is_certain(runs: list[list[_File]]) -> list[list[_File]]:
    """The ranks of jobs that started together can't be paired by their times, so each keeps just one."""
    if all(_started_apart(*pair) for pair in itertools.pairwise(runs)):
        return runs
    files = [file for run in runs for file in run]
    lowest = min(file.rank for file in files)
    for file in files:
        file.doubted = [other for other in files if other.rank != lowest]
    return [[file] for file in files if file.rank == lowest]


def _started_apart(earlier: list[_File], later: list[_File]) -> bool:
    spread = max(run[-1].started - run[0].started for run in (earlier, later))
    whole = all(len(run) == run[0].header.world_size for run in (earlier, later))
    return whole and later[0].started - earlier[-1].started > max(1.0, _APART_FACTOR * spread)


def _left_out(run: list[_File], runs: list[list[_File]]) -> tuple[str, ...]:
    notes = [_note(file.copies, f"the same record as {file.path.name}, and no longer") for file in run if file.copies]
    if doubted := run[0].doubted:
        notes.append(_note(doubted, "several jobs had this id at once, and nothing says which is whose"))
    for other in (other for other in runs if other is not run):
        if (run_id := other[0].header.run_id) != run[0].header.run_id:
            notes.append(_note(other, f"of another run, {run_id}"))
        elif other[0].overlaps(run[0]) or {file.rank for file in run}.isdisjoint(file.rank for file in other):
            notes.append(_note(other, "of another job with this id"))  # and not merely its restart
    return tuple(notes)


def _note(files: list[_File], reason: str) -> str:
    more = f" and {len(files) - _NAMED_FILES:,} more" * (len(files) > _NAMED_FILES)
    return f"left out {', '.join(file.path.name for file in files[:_NAMED_FILES])}{more}: {reason}"


def _grouped(files: Iterable[_File], key: Callable[[Header], Hashable]) -> list[list[_File]]:
    groups: defaultdict[Hashable, list[_File]] = defaultdict(list)
    for file in files:
        groups[key(file.header)].append(file)
    return list(groups.values())
