"""Appends to a rank's record on a thread of its own: a network file system can hang for minutes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from otel_train._internal.compat import crashes
from otel_train._internal.host.descriptors import is_still_on
from otel_train._internal.schema.record_format import (
    CRASH_SUFFIX,
    CUT_SUFFIX,
    HUNG_SUFFIX,
    SAVES_SUFFIX,
    STARTING_SUFFIX,
    OrderToEnd,
)
from otel_train._internal.schema.settings import variable
from otel_train._internal.util import background, own_time
from otel_train._internal.util.diagnostics import warn_once

_MAX_UNWRITTEN_BYTES = 8 * 2**20


def folder_name(run_id: str) -> str:
    """A safe folder name: the run id may be the user's text, with slashes or dots."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:64].lstrip("-")
    return plain if plain == run_id else f"{plain}-{hashlib.sha256(ascii(run_id).encode()).hexdigest()[:8]}"


def make_folder(of_run: Path) -> None:
    for folder in of_run.parent, of_run:
        with contextlib.suppress(FileExistsError):  # an existing folder is the user's, and gets no .gitignore
            folder.mkdir(parents=True)
            with contextlib.suppress(OSError):
                (folder / ".gitignore").write_text("*\n")


class RecordFile:
    def __init__(self, records: Path, run_id: str, rank: int, starting: bool = False) -> None:
        """`starting`: it is that of a slow start, and will be discarded unless the process dies first."""
        self._failed = self._discarded = False
        self._has_lost_lines = self._is_marked = False
        self._suffix = STARTING_SUFFIX if starting else ".jsonl"
        self._crash_file = None if starting else crashes.CrashFile()
        self.folder, self._rank = records / folder_name(run_id), rank
        self._chunks: deque[bytes] = deque()  # kept until they are written, so a disk that fills for a while loses none
        self._given = self._written = 0
        self._descriptor: int | None = None
        self._opened: os.stat_result | None = None
        self._path: Path | None = None
        self.closed = False
        self._wake = background.Event()
        self.new_beginning: Callable[[], list[bytes]] = list
        self.unwritten_saves: Callable[[], bytes] = bytes
        self._saves_written = b""
        self.takes_orders = False
        self.order_to_end: OrderToEnd | None = None
        self.ended = background.start(self._serve, "otel-train-record")

    def append(self, lines: bytes) -> None:
        if self._given - self._written < _MAX_UNWRITTEN_BYTES:
            self._given += len(lines)
            self._chunks.append(lines)
        else:
            self._has_lost_lines = True
            self._complain("the disk does not answer")
        self._wake.set()

    def cut(self) -> None:
        """The training goes on, and some of its lines will never come."""
        self._has_lost_lines = True
        self._wake.set()

    def close(self) -> None:
        self.closed = True
        self._wake.set()

    def discard(self) -> None:
        """Delete it. Its folder stays, since another rank may be about to write there."""
        self._discarded = True
        self.close()

    def has_failed(self, seconds: float) -> bool:
        """Call it after `close`. Waits up to `seconds` for the first write of a very short run."""
        if not self._written:
            self.ended.wait(seconds)
        return self._failed

    def _serve(self) -> None:
        closed = False
        while not closed:
            self._wake.wait()
            self._wake.clear()
            closed = self.closed
            try:
                with own_time.counted():
                    self._write()
                    self._write_saves()
                    self._look_for_order()
            except (OSError, ValueError) as error:
                self._complain(getattr(error, "strerror", None) or str(error))
                self._mark_as_cut(True)
            else:
                self._mark_as_cut(self._has_lost_lines)
        if self._descriptor is not None and is_still_on(self._descriptor, self._opened):
            try:
                os.close(self._descriptor)
            except OSError as error:  # NFS tells of a full disk only now
                self._complain(str(error.strerror))
                self._mark_as_cut(True)
        with contextlib.suppress(OSError):
            if self._crash_file is not None:
                self._crash_file.remove()
            if self._discarded and self._path is not None:
                self._mark_as_cut(False)
                self._path.unlink()

    def _mark_as_cut(self, is_cut: bool) -> None:
        """Or a reader would take its silence for a hang or a kill. A full disk still takes an empty file."""
        if self._path is not None and is_cut != self._is_marked:
            with contextlib.suppress(OSError):
                marker = self._path.with_suffix(CUT_SUFFIX)
                (marker.touch if is_cut else marker.unlink)()
                self._is_marked = is_cut

    def _write(self) -> None:
        chunks = self._chunks
        if self._path is not None and self._was_deleted(self._path):
            self._begin_again()
        while chunks:
            if self._descriptor is None or not is_still_on(self._descriptor, self._opened):
                self._descriptor = self._open()
            done = os.write(self._descriptor, chunks[0])
            self._written += done
            if rest := chunks.popleft()[done:]:
                chunks.appendleft(rest)

    def _write_saves(self) -> None:
        if self._path is None or (saves := self.unwritten_saves()) == self._saves_written:
            return
        path = self._path.with_suffix(SAVES_SUFFIX)
        if saves:
            (draft := path.with_suffix(".draft")).write_bytes(saves)
            draft.replace(path)
        else:
            path.unlink(missing_ok=True)
        self._saves_written = saves

    def _look_for_order(self) -> None:
        if self.takes_orders and self._path is not None:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self.order_to_end = msgspec.json.decode(
                    self._path.with_suffix(HUNG_SUFFIX).read_bytes(), type=OrderToEnd
                )

    def _was_deleted(self, path: Path) -> bool:
        """A file that was only moved is still written to."""
        if self._descriptor is not None and is_still_on(self._descriptor, self._opened):
            return not os.fstat(self._descriptor).st_nlink
        return not path.exists()

    def _begin_again(self) -> None:
        warn_once(f"the run's record in {self.folder} was deleted; it is begun again, with the totals so far")
        if self._descriptor is not None and is_still_on(self._descriptor, self._opened):
            os.close(self._descriptor)
        self._descriptor, self._path, self._saves_written, self._is_marked = None, None, b"", False
        essentials, coming = self.new_beginning(), b"".join(self._chunks.copy())
        self._chunks.appendleft(lines := b"".join(line for line in essentials if line not in coming))
        self._written -= len(lines)

    def _open(self) -> int:
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        descriptor = self._create(flags) if self._path is None else os.open(self._path, flags)
        self._opened = os.fstat(descriptor)
        return descriptor

    def _create(self, flags: int) -> int:
        """Each file has one writer, since appends from two machines can overwrite each other."""
        make_folder(self.folder)
        for launch in itertools.count(1):  # an id that the user has fixed comes again with each restart
            path = self.folder / f"rank-{self._rank}{f'.{launch}' * (launch > 1)}{self._suffix}"
            with contextlib.suppress(FileExistsError):
                descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
                self._path = path
                break
        if self._crash_file is not None:
            with contextlib.suppress(OSError):
                self._crash_file.create(path.with_suffix(CRASH_SUFFIX))
        return descriptor

    def _complain(self, cause: str) -> None:
        self._failed = True
        remedy = f"set {variable('dir')} to another folder, or to none"
        warn_once(f"the run's record can't be written in {self.folder.parent}: {cause}; {remedy}", key="record")
