"""Finds runs in a folder of records, by id, name or path."""

from __future__ import annotations

import contextlib
import functools
import os
import unicodedata
from pathlib import Path

from otel_train._internal.records.lines import Lines, RecordError, is_archive
from otel_train._internal.records.run_files import RunFiles, group_by_headers, group_quickly
from otel_train._internal.schema.record_format import FILES
from otel_train._internal.schema.settings import DEFAULT_DIR
from otel_train._internal.sinks.record.file import folder_name

_SHORTEST_PREFIX = 4


class RunIndex:
    """The runs in a folder, oldest first. The folder may hold runs, be one run's own, or hold `.otel-train`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs: list[RunFiles] = []
        self.refused: dict[Path, RecordError] = {}
        for each in folder, *_listed(folder, "*/"), *_listed(folder / DEFAULT_DIR, "*/"):
            try:
                self.runs += group_quickly(_records_in(each))
            except RecordError as error:
                self.refused[each] = error
        self.runs.sort(key=lambda run: run.header.started)

    def latest(self) -> RunFiles:
        newest = self.runs[-1] if self.runs else None
        for folder, error in self.refused.items():  # if the newest run is unreadable, don't show an older one
            if newest is None or _changed(folder) > _changed(newest.paths[0].parent):
                raise error
        if newest is None:
            raise RecordError(f"there are no run records in {self.folder}; name their folder with --dir")
        return newest

    def matching(self, text: str) -> list[RunFiles]:
        """The runs with this id; else those with this name; else the one whose id starts so."""
        composed = functools.partial(unicodedata.normalize, "NFC")  # an accent can be typed in two ways
        typed = composed(text)
        by_id = [each for each in self.runs if typed in (composed(each.header.run_id), each.paths[0].parent.name)]
        if found := by_id or [each for each in self.runs if composed(each.header.name) == typed]:
            return found
        if error := self.refused.get(self.folder / folder_name(text)):
            raise error
        if len(text) < _SHORTEST_PREFIX or os.path.exists(text):
            return []
        found = [each for each in self.runs if each.header.run_id.startswith(text)]
        if len(ids := sorted({each.header.run_id for each in found})) > 1:
            raise RecordError(f"{text!r} matches several runs: {', '.join(ids[:5])}")
        return found


def find(text: str | None, index: RunIndex) -> RunFiles:
    """The latest run that a `RUN` argument matches: an id, a name or a path."""
    if text is None:
        return index.latest()
    if os.path.isdir(text) and not index.matching(text):
        return RunIndex(Path(text)).latest()
    return find_all(text, index)[-1]


def find_all(text: str, index: RunIndex) -> list[RunFiles]:
    if found := index.matching(text):
        return found
    if not os.path.exists(text):
        raise RecordError(f"{text!r} is not a path, nor a run's id or name in {index.folder}; try `otel-train list`")
    path = Path(text)
    if not path.is_dir():
        return [run_containing(path)]
    other = RunIndex(path)
    return other.runs or [other.latest()]


def run_containing(path: Path) -> RunFiles:
    """The run that this file belongs to, from a fresh look at its folder."""
    alone = RunFiles(Lines(path).header, (path,), ())
    runs = group_by_headers(_records_in(path.parent)) if path.match(FILES) else []
    return next((each for each in runs if path in each.paths + each.replaced or each.header == alone.header), alone)


def _records_in(folder: Path) -> list[Path]:
    """Compressed records are included, so that the user is told to unpack them."""
    return [path for path in _listed(folder, f"{FILES}*") if path.match(FILES) or is_archive(path)]


def _listed(folder: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))
    return []


def _changed(folder: Path) -> float:
    return max((os.lstat(path).st_mtime for path in _records_in(folder)), default=0.0)
