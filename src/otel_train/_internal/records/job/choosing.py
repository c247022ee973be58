"""Which jobs the user means. An earlier attempt's id means that attempt alone, and any other `RUN` a whole job."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from otel_train._internal.records.folders import RunIndex, find, find_all
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.restarts import Link, jobs_among, launches_of
from otel_train._internal.records.lines import Depth, RecordError
from otel_train._internal.records.reading import size_of
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.util.wording import counted

Asked: TypeAlias = int | Literal["last", "all"] | None  # by `--attempt`
_MAX_OUTLINED_BYTES = 10**9  # a few seconds of reading


class JobFiles(NamedTuple):
    links: tuple[Link, ...]
    only: int | None = None  # the place of one attempt that is to stand alone

    @property
    def shown(self) -> RunFiles:
        """The run whose verdict is given."""
        return self.links[-1 if self.only is None else self.only].files

    def opened(self, depth: Depth | None = None, max_cores: int = 1) -> Job:
        """`depth` is for that run. By default a run is read as far as its verdict needs, unless it is huge."""

        def read(link: Link, is_shown: bool) -> RecordedRun:
            chosen = depth if is_shown or depth == "latest" else None
            if chosen is None:
                chosen = "ends" if sum(map(size_of, link.files.paths)) > _MAX_OUTLINED_BYTES else "outline"
            return RecordedRun(link.files, chosen, link.numbering, max_cores)

        return Job(self.links, read, self.only)

    def attempts(self, asked: Asked) -> list[JobFiles]:
        count = len(self.links)
        if isinstance(asked, int) and asked > count:
            job = f"{self.shown.header.name} ({self.shown.header.run_id})"
            raise RecordError(f"there is no attempt {asked:,}: {job} has had {counted(count, 'attempt')}")
        if asked is None or count == 1:
            return [self]
        places = range(count) if asked == "all" else [count - 1 if asked == "last" else asked - 1]
        return [self._replace(only=place) for place in places]


def one_job(text: str | None, index: RunIndex, asked: Asked = None) -> JobFiles:
    return jobs_of([find(text, index)], index)[0].attempts(asked)[-1]


def all_jobs(texts: Sequence[str], index: RunIndex, asked: Asked = None) -> list[JobFiles]:
    """All that the arguments match, or with none all in the folder."""
    chosen = [find_all(text, index) for text in texts] or [index.runs or [index.latest()]]
    known = _Jobs([files for runs in chosen for files in runs], index)
    jobs = [job for runs in chosen for job in known.of(runs)]
    having = [job for job in jobs if not isinstance(asked, int) or asked <= len(job.links)]
    return [each for job in having or jobs for each in job.attempts(asked)]


def jobs_of(runs: Sequence[RunFiles], index: RunIndex | None = None) -> list[JobFiles]:
    return _Jobs(runs, index).of(runs)


def records_folder(files: RunFiles) -> str:
    """Runs are joined only within one."""
    return os.path.dirname(os.path.dirname(os.path.abspath(files.paths[0])))


class _Jobs:
    """Those that some runs are part of."""

    def __init__(self, runs: Sequence[RunFiles], index: RunIndex | None) -> None:
        chosen: defaultdict[str, dict[_Key, RunFiles]] = defaultdict(dict)
        for files in runs:
            chosen[records_folder(files)][_key(files)] = files
        self._places: dict[_Key, JobFiles] = {}
        for folder, own in chosen.items():
            is_indexed = index is not None and os.path.abspath(index.folder) == folder
            names = {each.header.name for each in own.values()}
            beside = (index if index and is_indexed else RunIndex(Path(folder))).runs
            alike = {
                _key(each): each for each in beside if each.header.name in names and records_folder(each) == folder
            }
            for links in jobs_among(launches_of([*(alike | own).values()])) if len(alike | own) > 1 else ():
                self._places |= {_key(link.files): JobFiles(tuple(links), at) for at, link in enumerate(links)}

    def of(self, runs: Sequence[RunFiles]) -> list[JobFiles]:
        """A job whose last attempt is among these runs is given whole, in the place of that attempt."""
        found = [self._places.get(_key(files)) or JobFiles((Link(files),), 0) for files in runs]
        whole = {id(each.links[-1]) for each in found if each.only == len(each.links) - 1}
        return [
            each._replace(only=None) if id(each.links[-1]) in whole else each
            for each in found
            if id(each.links[-1]) not in whole or each.only == len(each.links) - 1
        ]


_Key: TypeAlias = tuple[str, str, float, int]


def _key(files: RunFiles) -> _Key:
    return os.path.abspath(files.paths[0].parent), files.header.run_id, files.header.started, files.header.rank
