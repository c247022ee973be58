"""Finds the runs' folders under a folder, which may also hold whole datasets and environments."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from otel_train._internal.schema.record_format import FILES
from otel_train._internal.schema.settings import DEFAULT_DIR
from otel_train._internal.server.pacing import Pace

_MAX_DEPTH = 10
_MAX_FILES = 5000  # with no record among them: the folder is a dataset's
_SLICE_SECONDS = 0.5
_SETTLED_NANOSECONDS = 2 * 10**9  # a file system's clock may be too coarse to show a second change before this
_NOT_PROJECTS = "node_modules", "site-packages", "__pycache__"
_OF_AN_ENVIRONMENT = "pyvenv.cfg", "conda-meta"


class _Listing(NamedTuple):
    changed: int | None  # None if it is to be listed again in any case
    folders: list[str]
    records: list[str]


class Search:
    def __init__(self, top: str) -> None:
        self._top = top
        self._listings: dict[str, _Listing] = {}
        self._holders = {top}  # of runs' folders. New runs are looked for in these each time, and elsewhere less often
        self._walk: Iterator[None] | None = None
        self._pace, self._walked_seconds = Pace(longest_rest=math.inf), 0.0
        self.has_looked_everywhere = False

    @property
    def is_under_way(self) -> bool:
        return self._walk is not None

    def records(self) -> dict[str, list[str]]:
        """The records' names, by their folders."""
        if self._walk is None and self._pace.is_due:
            self._walk, self._walked_seconds = self._everywhere(), 0.0
        if self._walk is not None:
            deadline, used = time.monotonic() + _SLICE_SECONDS, time.thread_time()
            is_over = not any(time.monotonic() > deadline for _ in self._walk)
            self._walked_seconds += time.thread_time() - used
            if is_over:
                self._walk, self.has_looked_everywhere = None, True
                self._pace.rest(time.monotonic(), self._walked_seconds)
        folders = [self._top, *(each for holder in sorted(self._holders) for each in self._listed(holder).folders)]
        return {folder: names for folder in folders if (names := self._listed(folder).records)}

    def _everywhere(self) -> Iterator[None]:
        """The nearest first."""
        waiting, seen = deque([(self._top, 0)]), set()
        while waiting:
            folder, depth = waiting.popleft()
            seen.add(folder)
            listing = self._listed(folder)
            if depth and listing.records:
                self._holders.add(os.path.dirname(folder))
            if os.path.basename(folder) == DEFAULT_DIR:
                self._holders.add(folder)
            elif depth < _MAX_DEPTH:
                waiting += ((each, depth + 1) for each in listing.folders)
            yield
        self._holders &= seen
        self._listings = {k: v for k, v in self._listings.items() if k in seen or os.path.dirname(k) in self._holders}

    def _listed(self, folder: str) -> _Listing:
        with contextlib.suppress(OSError):
            changed = os.stat(folder).st_mtime_ns
            if (known := self._listings.get(folder)) is None or known.changed != changed:
                is_settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
                known = self._listings[folder] = _Listing(changed if is_settled else None, *_contents(folder))
            return known
        return _Listing(None, [], [])


def _contents(folder: str) -> tuple[list[str], list[str]]:
    """The only link that is followed is `.otel-train`, which on a cluster often leads to another disk."""
    folders, records, files = [], [], itertools.count(1)
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name in _OF_AN_ENVIRONMENT:
                return [each for each in [os.path.join(folder, DEFAULT_DIR)] if os.path.isdir(each)], []
            if entry.is_dir(follow_symlinks=name == DEFAULT_DIR):
                folders += [entry.path] * (name == DEFAULT_DIR or not (name.startswith(".") or name in _NOT_PROJECTS))
            elif name.startswith("rank-") and fnmatch.fnmatchcase(name, FILES):
                records.append(name)
            elif next(files) > _MAX_FILES and not records:
                own = os.path.join(folder, DEFAULT_DIR)
                return list(dict.fromkeys(folders + [own] * os.path.isdir(own))), []
    return folders, sorted(records, key=lambda name: (len(name), name))
