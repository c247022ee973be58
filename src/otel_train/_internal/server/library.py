"""The jobs under a folder and their verdicts. A record is read once, and a live one from where it was left."""

from __future__ import annotations

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.choosing import JobFiles
from otel_train._internal.records.job.restarts import Launch, jobs_among
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.reading import gc_paused
from otel_train._internal.records.run_files import group_quickly
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports.trials import Trial, trial_of
from otel_train._internal.schema.settings import DEFAULT_DIR
from otel_train._internal.server.pacing import REST_OF_A_RUN, REST_OF_THE_LIST, Chore
from otel_train._internal.server.search import Search
from otel_train._internal.util.diagnostics import described

_SLICE_SECONDS = 2.0  # of reading ended jobs, between two looks at the live ones


class Entry(NamedTuple):
    key: str  # of its first attempt, so that a link outlasts a restart
    project: str
    files: JobFiles
    stamp: tuple[object, ...]  # changes whenever one of its files does


class _Folder(NamedTuple):
    stamp: tuple[object, ...]
    launches: list[Launch]
    problem: str | None = None


class _Followable(Protocol):
    run: RecordedRun

    def catch_up(self) -> None: ...


_Read = TypeVar("_Read", bound=_Followable)


class Followed(Generic[_Read]):
    """A job or its report, read again only as far as it has changed."""

    def __init__(self, read: Callable[[JobFiles], _Read]) -> None:
        self._read = read
        self._entry: Entry | None = None
        self._found: _Read | None = None

    def is_current(self, entry: Entry) -> bool:
        return self._found is not None and self._found.run.state != "running" and entry == self._entry

    def current(self, entry: Entry) -> _Read:
        found, before, is_current = self._found, self._entry, self.is_current(entry)
        self._found, self._entry = None, entry
        if found is not None and not is_current:
            is_going_on = before is not None and before.files == entry.files and found.run.state == "running"
            found = found if is_going_on and not any(rank.was_deleted() for rank in found.run.ranks) else None
            if found is not None:
                found.catch_up()
        with gc_paused():
            self._found = found or self._read(entry.files)
        return self._found


class Library:
    def __init__(self, top: Path) -> None:
        self.top = os.path.abspath(top)
        self.entries: dict[str, Entry] = {}
        self.trials: dict[str, Trial | str] = {}  # by key: its row, or why it has none
        self.changes = 0  # counts those of anything that the list shows
        self.search = Search(self.top)
        self.looking, self.judging = Chore(self._look, REST_OF_A_RUN), Chore(self._judge, REST_OF_THE_LIST)
        self._folders: dict[str, _Folder] = {}
        self._keys: dict[str, str] = {}  # of each job, by those of all its attempts and by their ids
        self._lasts: dict[str, str] = {}  # the key of each job's last attempt
        self._judged: dict[str, Entry] = {}
        self._live: dict[str, Followed[Job]] = {}

    def entry(self, key: str) -> Entry | None:
        return self.entries.get(self._keys.get(key, key))

    def is_up_to_date(self) -> bool:
        return self.search.has_looked_everywhere and not self._unjudged(self.entries)

    def _unjudged(self, entries: dict[str, Entry]) -> list[Entry]:
        return [entry for key, entry in entries.items() if key not in self._live and self._judged.get(key) != entry]

    def problems(self) -> list[str]:
        of_folders = [each.problem for each in self._folders.values() if each.problem]
        return of_folders + [each for key in self.entries if isinstance(each := self.trials.get(key), str)]

    def problem_of(self, key: str) -> str | None:
        return next((each.problem for folder, each in self._folders.items() if _key(folder, 0) == key), None)

    def _look(self) -> bool:
        was_searching = not self.search.has_looked_everywhere
        with gc_paused():
            folders = {folder: self._folder(folder, names) for folder, names in self.search.records().items()}
        if folders != self._folders or was_searching:
            self._folders = folders
            self._join()
            self.changes += 1
        return self.search.is_under_way

    def _folder(self, folder: str, names: list[str]) -> _Folder:
        known, stamp = self._folders.get(folder), tuple(_stamp(folder, name) for name in names)
        if known and known.stamp == stamp and not any(each.state == "running" for each in known.launches):
            return known
        try:
            runs = group_quickly([Path(folder, name) for name in names])
            return _Folder(stamp, [Launch(files, Rank(files.paths[0], "latest")) for files in runs])
        except Exception as error:
            return _Folder(stamp, [], _in_words(error, folder))

    def _join(self) -> None:
        beside: defaultdict[str, list[Launch]] = defaultdict(list)
        known: dict[int, tuple[str, tuple[object, ...]]] = {}
        for folder, each in self._folders.items():
            beside[os.path.dirname(folder)] += each.launches
            known |= {id(launch.files): (_key(folder, at), each.stamp) for at, launch in enumerate(each.launches)}
        entries, keys, lasts_before, self._lasts = {}, dict[str, str](), self._lasts, {}
        for holder, launches in beside.items():
            project = _project(holder, self.top)
            for links in jobs_among(launches):
                own, stamps = zip(*(known[id(link.files)] for link in links), strict=True)
                entries[own[0]] = Entry(own[0], project, JobFiles(tuple(links)), stamps)
                self._lasts[own[0]] = own[-1]
                keys |= dict.fromkeys([*own, *(link.files.header.run_id for link in links)], own[0])
        for alias, first in self._keys.items():  # a link still works once the job's first attempt has been deleted
            if alias not in keys and (last := lasts_before[first]) in keys:
                keys[alias] = keys[last]
        self.entries, self._keys = entries, keys

    def _judge(self) -> bool:
        """Every job gets a row from its last lines before any is read through for its verdict."""
        entries = self.entries
        for kept in self.trials, self._judged, self._live:
            for gone in kept.keys() - entries.keys():
                del kept[gone]
        for key, followed in list(self._live.items()):
            self._read_through(entries[key], followed)
        due = self._unjudged(entries)
        for entry in (each for each in due if each.key not in self.trials):
            self._put(entry, lambda entry: entry.files.opened("latest"))
            self.changes += 1
        deadline = time.monotonic() + _SLICE_SECONDS
        for entry in sorted(due, key=lambda each: -each.files.shown.header.started):
            if time.monotonic() > deadline:
                return True
            self._read_through(entry, Followed(lambda files: files.opened("outline")))
        return False

    def _read_through(self, entry: Entry, followed: Followed[Job]) -> None:
        trial = self._put(entry, followed.current)
        self._judged[entry.key] = entry
        if trial and trial.figures.state == "running":
            self._live[entry.key] = followed
        else:
            self._live.pop(entry.key, None)
        self.changes += 1

    def _put(self, entry: Entry, read: Callable[[Entry], Job]) -> Trial | None:
        try:
            with gc_paused():
                self.trials[entry.key] = trial = trial_of(entry.files, read(entry))
            return trial
        except Exception as error:
            self.trials[entry.key] = _in_words(error, str(entry.files.shown.paths[0].parent))
            return None


def _stamp(folder: str, name: str) -> tuple[object, ...]:
    try:
        status = os.stat(f"{folder}{os.sep}{name}")
    except OSError:  # reading it will say why
        return (name,)
    return name, status.st_size, status.st_mtime_ns


def _key(folder: str, place: int) -> str:
    return hashlib.sha256(os.fsencode(f"{folder}\n{place}")).hexdigest()[:12]


def _project(holder: str, top: str) -> str:
    parts = Path(os.path.relpath(holder, top)).parts
    return "/".join(each for each in parts if each not in (DEFAULT_DIR, os.pardir))


def _in_words(error: Exception, folder: str) -> str:
    """One record that trips us up must not take the list of the others down."""
    return str(error) if isinstance(error, RecordError) else f"{folder}: internal error: {described(error)}"
