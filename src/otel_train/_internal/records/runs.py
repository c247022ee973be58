"""One run, put together from its ranks' records."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from otel_train._internal.records.arithmetic import across_ranks
from otel_train._internal.records.folders import RunIndex, run_containing
from otel_train._internal.records.lines import Depth, RecordError, Unreadable
from otel_train._internal.records.ranks import Rank, checkpoint_key
from otel_train._internal.records.reading import gc_paused, read_ranks
from otel_train._internal.records.renumbering import AS_RECORDED, Numbering
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint, Event
from otel_train._internal.schema.settings import DEFAULT_DIR

_STATES = (
    "running",
    "failed",
    "killed",
    "interrupted",
    "unknown",
    "completed",
)  # a run has its ranks' first
_NAMED_RANGES = 8
_MAX_HOST_RANKS = 1024


class RecordedRun:
    def __init__(
        self, files: RunFiles, depth: Depth = "whole", numbering: Numbering = AS_RECORDED, max_cores: int = 1
    ) -> None:
        """At the depth `ends`, the first rank's outline is still read."""
        self.ranks: list[Rank] = []
        self.folder = files.paths[0].parent
        self.resumes: tuple[RecordedRun, int] | None = None  # the attempt that it goes on from, and after which step
        self._depth, self._numbering, self._max_cores = depth, numbering, max_cores
        self._read: dict[Path, Rank] = {}
        self._files = run_containing(files.paths[0]) if files.left_out is None else files
        self._read_files()

    def catch_up(self) -> None:
        deleted = next((rank for rank in self.ranks if rank.was_deleted()), None)
        if deleted and deleted.is_slow_start:  # it has reached its first step
            self._files = RunIndex(self.folder).latest()
        elif deleted:
            raise RecordError(f"{deleted.path} has been deleted; a run that is still going on begins its record again")
        elif len(self.ranks) < self.world_size or any(rank.is_slow_start for rank in self.ranks):
            self._files = run_containing(self.ranks[0].path)  # it may have more files by now
        self._read_files()

    def _read_files(self) -> None:
        paths = dict.fromkeys(self._files.paths)
        self._read = {path: rank for path, rank in self._read.items() if path in paths}
        self._unreadable: list[Unreadable] = []
        self._checkpoints: list[Checkpoint] | None = None
        for rank in self._read.values():
            try:
                with gc_paused():
                    rank.catch_up()
            except Unreadable as error:
                self._unreadable.append(error)
        unread = [path for path in paths if path not in self._read]
        first = unread[:1] if self._depth == "ends" and not self._read else []
        for found in (
            *read_ranks(first, "outline", self._numbering, 1),
            *read_ranks(unread[len(first) :], self._depth, self._numbering, self._max_cores),
        ):
            if isinstance(found, Unreadable):
                self._unreadable.append(found)
            else:
                self._read[found.path] = found
        if not self._read:
            raise self._unreadable[0]
        self.ranks = sorted(self._read.values(), key=lambda rank: rank.number)

    @property
    def lead(self) -> Rank:
        """The lowest rank that has figures. What is not combined over the ranks is taken from it."""
        return next((rank for rank in self.ranks if rank.reading), self.ranks[0])

    @property
    def state(self) -> str:
        states = {rank.state for rank in self.ranks}
        return next((state for state in _STATES if state in states), self.ranks[0].state)

    @property
    def started(self) -> float:
        return min(rank.started for rank in self.ranks)

    @property
    def elapsed(self) -> float:
        """Each rank measures its own, since two machines' clocks may differ."""
        return float(across_ranks(catalog.ELAPSED_TIME, (rank.elapsed for rank in self.ranks)))

    @property
    def step(self) -> int:
        return int(across_ranks(catalog.RUN_STEP, (rank.latest.step for rank in self.ranks)))

    @property
    def saved_step(self) -> int:
        """The step of the latest save on any rank, or 0."""
        return max(rank.latest.saved_step or 0 for rank in self.ranks)

    @property
    def world_size(self) -> int:
        return max(max(rank.header.world_size, rank.number + 1) for rank in self.ranks)

    @property
    def working_folder(self) -> Path | None:
        """The script's, going by the default place of the records."""
        records = Path(os.path.abspath(self.folder)).parent
        return records.parent if records.name == DEFAULT_DIR else None

    def unheard(self) -> list[Rank]:
        """The ranks whose records have stopped while they went on. Any of them may be making progress."""
        return [rank for rank in self.ranks if rank.is_cut and rank.end is None]

    def absent_ranks(self) -> dict[int, str]:
        """The ranks with no record whose host is known: they would have written where a rank beside them did."""
        blocks = {(*rank.header.host_ranks, rank.header.host) for rank in self.ranks if rank.header.host_ranks}
        present = {rank.number for rank in self.ranks}
        hosts = {n: host for first, last, host in blocks for n in range(first, min(last + 1, first + _MAX_HOST_RANKS))}
        return {number: host for number, host in sorted(hosts.items()) if number not in present}

    def events(self, name: str) -> list[tuple[Rank, Event]]:
        """All ranks' events of this name, the earliest step first."""
        found = [(rank, event) for rank in self.ranks for event in rank.events(name)]
        return sorted(found, key=lambda pair: (pair[1].step, pair[0].started + pair[1].time))

    def anomaly_counts(self) -> Counter[str]:
        """By event name, over all ranks."""
        counts: Counter[str] = Counter()
        for rank in self.ranks:
            counts.update(rank.anomaly_counts)
            counts.update(rank.repeats)
        return counts

    def checkpoints(self) -> list[Checkpoint]:
        """Saves and loads in order of step. One that several ranks took part in is listed once."""
        if self._checkpoints is None:
            lowest = {rank.checkpoints_digest: rank for rank in reversed(self.ranks)}.values()
            ranks = sorted(lowest, key=attrgetter("number"), reverse=True)
            distinct = {checkpoint_key(each): each for rank in ranks for each in rank.checkpoints}
            self._checkpoints = sorted(distinct.values(), key=attrgetter("step_number", "start"))
        return self._checkpoints

    def saves(self) -> list[Checkpoint]:
        return [each for each in self.checkpoints() if each.operation == "save"]

    def missing(self) -> list[str]:
        """Notes on ranks, files and lines that could not be read or were left out."""
        found = []
        present = sorted({rank.number for rank in self.ranks})
        if len(present) < self.world_size:
            edges = itertools.pairwise([-1, *present, self.world_size])
            absent = _in_words([(before + 1, after - 1) for before, after in edges if after - before > 1])
            found.append(f"no record of {absent}: totals cover {len(present):,} of {self.world_size:,} ranks")
        found += self._files.left_out or ()
        return [*found, *map(str, self._unreadable), *(each for rank in self.ranks for each in rank.damage())]


def ranks_in_words(ranks: Iterable[Rank]) -> str:
    return numbers_in_words(rank.number for rank in ranks)


def numbers_in_words(numbers: Iterable[int]) -> str:
    """Such as "ranks 2-3, 5"."""
    counted = enumerate(sorted(set(numbers)))
    ranges = [[number for _, number in group] for _, group in itertools.groupby(counted, lambda at: at[1] - at[0])]
    return _in_words([(each[0], each[-1]) for each in ranges])


def _in_words(ranges: list[tuple[int, int]]) -> str:
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_NAMED_RANGES]]
    several = len(parts) > 1 or "-" in parts[0]
    return f"rank{'s' * several} {', '.join(parts)}{' and more' * (len(ranges) > _NAMED_RANGES)}"
