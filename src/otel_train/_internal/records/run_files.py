"""Groups a folder's files into runs. Their headers decide, since people copy and rename files."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from otel_train._internal.records.lines import Lines, Unreadable, identity_of
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.schema.record_format import STARTING_SUFFIX, Header

_LATE_SECONDS = 60.0  # a rank that starts this long after another has ended belongs to another run
_APART_FACTOR = 5.0  # two jobs started apart if the gap is this many times the spread of their own ranks' starts
_SLOW_START_SECONDS = 1.0  # at least, or it would have no record
_NAMED_FILES = 4
_JOB_FIELDS = "group", "job", "name"  # of the header: these may tell apart two jobs that have one run id


class RunFiles(NamedTuple):
    header: Header
    paths: tuple[Path, ...]  # in order of rank, with any that are known to be unreadable last
    left_out: tuple[str, ...] | None = None  # notes on the folder's other files; None if not all were opened
    replaced: tuple[Path, ...] = ()  # records of its ranks' slow starts that are still there


class _File:
    def __init__(self, path: Path) -> None:
        lines = Lines(path)
        self.path, self.header, self.size = path, lines.header, lines.size
        self.rank, self.started = self.header.rank, self.header.started
        self.copies: list[_File] = []
        self.replaced: list[Path] = []
        self.ambiguous: list[_File] = []  # files that may belong to this run or to another

    @functools.cached_property
    def ended(self) -> float:
        return Rank(self.path, "ends").ended

    def overlaps(self, other: _File) -> bool:
        skew = 0 if self.header.host == other.header.host else CLOCK_SKEW_SECONDS
        return max(self.started, other.started) + skew < min(self.ended, other.ended)


def group_quickly(paths: Sequence[Path]) -> list[RunFiles]:
    """Opens only the first and last files, if they are of one run and their names match their ranks."""
    if paths and all(re.fullmatch(r"rank-\d+\.jsonl", path.name) for path in paths):
        try:
            ends = [_File(path) for path in dict.fromkeys([paths[0], paths[-1]])]
        except Unreadable:
            return group_by_headers(paths)
        if all(each.path.stem == f"rank-{each.rank}" for each in ends) and len(_runs(ends)) == 1:
            return [RunFiles(ends[0].header, tuple(paths), () if len(paths) == 1 else None)]
    return group_by_headers(paths)


def group_by_headers(paths: Sequence[Path]) -> list[RunFiles]:
    """Opens every file. The oldest run comes first."""
    files, unreadable = [], {}
    for path in paths:
        try:
            files.append(_File(path))
        except Unreadable as error:
            unreadable[path] = error
    if unreadable and not files:
        raise next(iter(unreadable.values()))
    runs = [sorted(run, key=lambda file: file.rank) for run in _runs(_without_copies(_without_replaced(files)))]
    found = [
        RunFiles(
            run[0].header,
            (*(file.path for file in run), *unreadable),
            _left_out(run, runs),
            tuple(path for file in run for each in (file, *file.copies) for path in each.replaced),
        )
        for run in runs
    ]
    return sorted(found, key=lambda run: run.header.started)


def _without_copies(files: list[_File]) -> list[_File]:
    kept = []
    for same in _grouped(files, identity_of):
        # A copy that was made during the run is shorter.
        longest = max(same, key=lambda file: (file.header.begun_again or 0, file.size))
        longest.copies = [file for file in same if file is not longest]
        kept.append(longest)
    return kept


def _without_replaced(files: list[_File]) -> list[_File]:
    """A rank that dies or freezes just after its first step has not yet deleted the record of its slow start."""
    kept = []
    for of_process in _grouped(files, attrgetter("run_id", "process")):
        starts = [file for file in of_process if file.header.process and file.path.name.endswith(STARTING_SUFFIX)]
        kept += (others := [file for file in of_process if file not in starts])
        for start in starts:
            # The process may have made an earlier run with the same id.
            if later := next((file for file in others if file.ended > start.started + _SLOW_START_SECONDS), None):
                later.replaced.append(start.path)
            else:
                kept.append(start)
    return kept


def _runs(files: list[_File]) -> list[list[_File]]:
    runs = []
    for same_id in _grouped(files, attrgetter("run_id")):
        # A rank that was given no world size records its own rank plus one, which tells nothing apart.
        sized = any(file.header.world_size > file.rank + 1 for file in same_id)
        for same_size in _grouped(same_id, attrgetter("world_size")) if sized else [same_id]:
            runs += _by_job(same_size)
    return runs


def _by_job(files: list[_File]) -> list[list[_File]]:
    """Where two files have the same rank, splits all the files by a header field in which those two differ."""
    by_rank = _grouped(files, attrgetter("rank"))
    for field in map(attrgetter, _JOB_FIELDS):
        differs = any(len(_grouped(twins, field)) > 1 for twins in by_rank)
        if differs and all(field(file.header) is not None for file in files):
            return [run for part in _grouped(files, field) for run in _by_job(part)]
    return _by_time(files)


def _by_time(files: list[_File]) -> list[list[_File]]:
    """Goes through the files in order of start. A rank number that comes again begins a new launch."""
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
    concurrent: list[list[list[_File]]] = []  # groups of launches that ran at the same time
    for run in (list(launch.values()) for launch in launches if launch):
        if concurrent and concurrent[-1][-1][0].overlaps(run[0]):
            concurrent[-1].append(run)
        else:
            concurrent.append([run])
    return [run for together in concurrent for run in _without_ambiguous(together)]


def _comes_too_late(file: _File, first: _File) -> bool:
    groups = {file.header.group, first.header.group}
    # Two machines' clocks may differ, so across machines the gap counts only if the process groups differ too.
    comparable = file.header.host == first.header.host or (len(groups) > 1 and None not in groups)
    return comparable and file.started - first.started > _LATE_SECONDS and file.started - first.ended > _LATE_SECONDS


def _without_ambiguous(runs: list[list[_File]]) -> list[list[_File]]:
    """If jobs started together, start times can't say which rank is whose. Each then keeps only its lowest rank."""
    if all(_started_apart(*pair) for pair in itertools.pairwise(runs)):
        return runs
    files = [file for run in runs for file in run]
    lowest = min(file.rank for file in files)
    for file in files:
        file.ambiguous = [other for other in files if other.rank != lowest]
    return [[file] for file in files if file.rank == lowest]


def _started_apart(earlier: list[_File], later: list[_File]) -> bool:
    spread = max(run[-1].started - run[0].started for run in (earlier, later))
    whole = all(len(run) == run[0].header.world_size for run in (earlier, later))
    return whole and later[0].started - earlier[-1].started > max(1.0, _APART_FACTOR * spread)


def _left_out(run: list[_File], runs: list[list[_File]]) -> tuple[str, ...]:
    notes = [
        _note(file.copies, f"the same record as {file.path.name}, with nothing more in it")
        for file in run
        if file.copies
    ]
    if ambiguous := run[0].ambiguous:
        notes.append(_note(ambiguous, "several jobs had this id at once, and nothing says which is whose"))
    for other in (other for other in runs if other is not run):
        if (run_id := other[0].header.run_id) != run[0].header.run_id:
            notes.append(_note(other, f"of another run, {run_id}"))
        elif other[0].overlaps(run[0]) or {file.rank for file in run}.isdisjoint(file.rank for file in other):
            notes.append(_note(other, "of another job with this id"))  # a mere restart needs no note
    return tuple(notes)


def _note(files: list[_File], reason: str) -> str:
    more = f" and {len(files) - _NAMED_FILES:,} more" * (len(files) > _NAMED_FILES)
    return f"left out {', '.join(file.path.name for file in files[:_NAMED_FILES])}{more}: {reason}"


def _grouped(files: Iterable[_File], key: Callable[[Header], Hashable]) -> list[list[_File]]:
    groups: defaultdict[Hashable, list[_File]] = defaultdict(list)
    for file in files:
        groups[key(file.header)].append(file)
    return list(groups.values())
