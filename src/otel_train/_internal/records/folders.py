"""Finds runs in a folder of records, by id, name or path."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from otel_train._internal.records.launches import Launch, at_a_glance, by_headers
from otel_train._internal.records.lines import Lines, RecordError, is_archive
from otel_train._internal.schema.record_format import FILES
from otel_train._internal.schema.settings import Settings
from otel_train._internal.sinks.record_file import folder_name

_SHORTEST_PREFIX = 4


class Shelf:
    """The runs in a folder, oldest first. It may also be one run's own folder, or the project around the records."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.launches: list[Launch] = []
        self.refused: dict[Path, RecordError] = {}
        for each in folder, *_listed(folder, "*/"), *_listed(folder / Settings.dir, "*/"):
            try:
                self.launches += at_a_glance(_records_in(each))
            except RecordError as error:
                self.refused[each] = error
        self.launches.sort(key=lambda launch: launch.header.started)

    def latest(self) -> Launch:
        newest = self.launches[-1] if self.launches else None
        for folder, error in self.refused.items():  # an older run must not stand in for one that can't be read
            if newest is None or _changed(folder) > _changed(newest.files[0].parent):
                raise error
        if newest is None:
            raise RecordError(f"there are no run records in {self.folder}; name their folder with --dir")
        return newest

    def called(self, text: str) -> list[Launch]:
        """By id, else by name, else by the start of an id."""
        by_id = [each for each in self.launches if text in (each.header.run_id, each.files[0].parent.name)]
        if found := by_id or [each for each in self.launches if each.header.name == text]:
            return found
        if error := self.refused.get(self.folder / folder_name(text)):
            raise error
        if len(text) < _SHORTEST_PREFIX or os.path.exists(text):
            return []
        found = [each for each in self.launches if each.header.run_id.startswith(text)]
        if len(ids := sorted({each.header.run_id for each in found})) > 1:
            raise RecordError(f"{text!r} begins the ids of several runs: {', '.join(ids[:5])}")
        return found


def find(text: str | None, shelf: Shelf) -> Launch:
    """The latest run that the text stands for."""
    if text is None:
        return shelf.latest()
    return Shelf(Path(text)).latest() if os.path.isdir(text) and not shelf.called(text) else find_all(text, shelf)[-1]


def find_all(text: str, shelf: Shelf) -> list[Launch]:
    if found := shelf.called(text):
        return found
    if not os.path.exists(text):
        raise RecordError(f"{text!r} is not a path, nor a run's id or name in {shelf.folder}; try `otel-train list`")
    path = Path(text)
    if not path.is_dir():
        return [launch_with(path)]
    other = Shelf(path)
    return other.launches or [other.latest()]


def launch_with(path: Path) -> Launch:
    """The run that this file is a part of, as its folder is now."""
    alone = Launch(Lines(path).header, (path,), ())
    launches = by_headers(_records_in(path.parent)) if path.match(FILES) else []
    return next((each for each in launches if path in each.files or each.header == alone.header), alone)


def _records_in(folder: Path) -> list[Path]:
    """With those that have been compressed, which are not to be passed over in silence."""
    return [path for path in _listed(folder, f"{FILES}*") if path.match(FILES) or is_archive(path)]


def _listed(folder: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))
    return []


def _changed(folder: Path) -> float:
    return max((os.lstat(path).st_mtime for path in _records_in(folder)), default=0.0)
