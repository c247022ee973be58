"""Finds where a save is now. Scripts rename what they save, delete it, and write other saves over it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.schema.stamps import FileStamp
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted_path

_MAX_FILES = 10_000
_CLOSED_WITHIN_NANOSECONDS = 60 * 10**9


class Save(Protocol):
    path: str | None
    size: int | None
    stamp: FileStamp | None


def stamp_of(path: str | None, is_closed: bool) -> FileStamp | None:
    try:
        status = os.stat(path or "")
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):  # other ranks are still writing there
        return FileStamp(status.st_ino, 0, None)
    return FileStamp(status.st_ino, status.st_mtime_ns, status.st_size if is_closed else None)


def is_same_file(saved: FileStamp | None, loaded: FileStamp | None) -> bool:
    """Under whatever names, within one folder."""
    if saved is None or loaded is None:
        return False
    if saved.size is not None:
        return saved[1:] == loaded[1:]
    return saved.inode == loaded.inode and 0 <= loaded.modified - saved.modified < _CLOSED_WITHIN_NANOSECONDS


def folder_size(path: str) -> int | None:
    total = entries = 0
    for folder, _, names in os.walk(path):
        entries += 1 + len(names)
        if entries > _MAX_FILES:
            return None
        total += sum(os.path.getsize(os.path.join(folder, name)) for name in names)
    return total


def is_url(path: str) -> bool:
    return "://" in path


class SavedFiles:
    def __init__(self, working_folder: Path | None = None) -> None:
        """`working_folder` is the script's, where that is known. Records of the first release have relative paths."""
        self._working_folder = working_folder
        self._nearby = functools.cache(self._list_nearby)

    def place_of(self, save: Save, later: Sequence[Save]) -> str | None:
        """Its absolute path, if it is there and is not one of the later saves. A URL is taken on trust."""
        if (path := self.absolute(save.path)) is None:
            return None
        is_reused = any(each.path == save.path for each in later)
        if is_url(path):
            return None if is_reused else path
        with contextlib.suppress(OSError, ValueError):
            if _is_still_there(save, later, path, is_reused):
                return path
        for other, status in self._nearby(Path(path).parent) if save.stamp else ():
            with contextlib.suppress(OSError):
                if _holds(save, later, status) and (not stat.S_ISDIR(status.st_mode) or _is_as_full(save, other)):
                    return other
        return None

    def absolute(self, path: str | None) -> str | None:
        if path is None or is_url(path) or os.path.isabs(path):
            return path
        return os.path.abspath(self._working_folder / path) if self._working_folder else None

    def _list_nearby(self, folder: Path) -> list[tuple[str, os.stat_result]]:
        """What is in that folder, its parent or the working folder, or one level down from them."""
        tops = dict.fromkeys(filter(None, (folder, folder.parent, self._working_folder)))
        near = [each for top in tops for each in itertools.islice(_entries(top), _MAX_FILES)]
        below = (each for path, status in near if stat.S_ISDIR(status.st_mode) for each in _entries(path))
        return [*near, *itertools.islice(below, _MAX_FILES)]


def last_that_exists(good: Sequence[Checkpoint], saves: list[Checkpoint]) -> Checkpoint | None:
    """The latest of this process's good saves that is still on the disk, under the path that it has now."""
    working_folder = None
    with contextlib.suppress(OSError):  # it is gone
        working_folder = Path.cwd()
    files = SavedFiles(working_folder)
    for save in reversed(good):
        later = saves[saves.index(save) + 1 :] if save in saves else saves
        if (path := files.place_of(save, later)) is not None or save.path is None:
            shown = path if path is None or path == save.path else printable(redacted_path(path), 1024)
            return dataclasses.replace(save, path=shown)
    return None


def _entries(folder: Path | str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                yield os.path.abspath(entry.path), entry.stat(follow_symlinks=False)


def _is_still_there(save: Save, later: Sequence[Save], path: str, is_reused: bool) -> bool:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return not is_reused and not any(_matches(each, status) for each in later) and bool(os.listdir(path))
    if save.stamp is None:
        return not is_reused and (save.size or 0) <= status.st_size
    return _holds(save, later, status)


def _holds(save: Save, later: Sequence[Save], status: os.stat_result) -> bool:
    """A deleted file's inode is used again and clocks are coarse, so a file is the last save's that it matches."""
    if _matches(save, status):
        return not any(_matches(each, status) for each in later)
    # A move to another file system, or a look from another machine, may change the inode alone.
    return _is_alike(save, status) and not any(_is_alike(each, status) for each in later)


def _is_alike(save: Save, status: os.stat_result) -> bool:
    return save.stamp is not None and (save.stamp.modified, save.stamp.size) == (status.st_mtime_ns, status.st_size)


def _matches(save: Save, status: os.stat_result) -> bool:
    if (stamp := save.stamp) is None or stamp.inode != status.st_ino:
        return False
    if stat.S_ISDIR(status.st_mode):
        return not stamp.modified
    if stamp.size is not None:
        return _is_alike(save, status)
    return 0 <= status.st_mtime_ns - stamp.modified < _CLOSED_WITHIN_NANOSECONDS and (save.size or 0) <= status.st_size


def _is_as_full(save: Save, folder: str) -> bool:
    return save.size is not None and 0 < save.size <= (folder_size(folder) or 0)
