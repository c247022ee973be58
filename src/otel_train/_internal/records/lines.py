"""Reads the lines of one rank's record, a bounded piece at a time, and notes which are damaged."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import operator
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias, get_args

import msgspec
import numpy as np

from otel_train._internal.records.renumbering import AS_RECORDED, Numbering
from otel_train._internal.schema.record_format import (
    FORMAT,
    MAX_LINE_BYTES,
    VERSION,
    Curves,
    Gpu,
    Header,
    Line,
    Progress,
    Reading,
    Seconds,
)
from otel_train._internal.schema.thresholds import WARM_UP_STEPS
from otel_train._internal.util.wording import counted

# How much of a file is read. `outline` skips the lines that no verdict needs, and `values` all but what was logged.
# `ends` skips the middle of a long file, and `latest` all that its last figures don't need.
Depth: TypeAlias = Literal["whole", "outline", "values", "ends", "latest"]

_SETUP_LINE = rb'\n(\{"type":"(?:hyperparameters"|code"|checkpoint"(?=.*"operation":"load")).*)'
_VALUE_LINES = b'{"type":"curves"', b'{"type":"epoch"', b'{"type":"evaluation"'
_DETAIL_LINES = b"[", *_VALUE_LINES, b'{"type":"step"', b'{"type":"reading"', b'{"type":"layers"', b'{"type":"stage"'
_READING = b'\n{"type":"reading"'
_BRACKET = ord("[")
_PIECE_BYTES = 2**18
_SEARCHED_BYTES = 2**22  # at the end of a file, for its last reading
_SKIMMED_BYTES = 2**17  # at each end
_NAMED_LINES = 5
_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)
_ARCHIVES = (".gz", ".tgz", ".tar", ".zip", ".bz2", ".xz", ".zst", ".7z")
_TYPES = [kind.__struct_config__.tag for kind in get_args(Line) if kind is not Progress]


class EarlierReading(msgspec.Struct, tag="reading", gc=False):
    """All that a later reading does not replace."""

    time: Seconds
    gpus: list[Gpu] = []


class _EarlierCurves(msgspec.Struct, tag="curves", gc=False):
    """A later reading has their extremes."""


class EarlierProgress(msgspec.Struct, gc=False):
    """A piece's progress lines, with None for each that was not wanted. The last is always there."""

    rows: list[Progress | None]


_BRIEFLY = {Reading: EarlierReading, Curves: _EarlierCurves}
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
_brief_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(
    functools.reduce(operator.or_, (_BRIEFLY.get(kind, kind) for kind in get_args(Line)))
)
_json_checker = msgspec.json.Decoder(msgspec.Raw)


class RecordError(Exception):
    """Input that the command refuses. The message is shown to the user."""


class Unreadable(RecordError):
    """One rank's file can't be read. The report can go on with the other ranks."""


class Lines:
    """Remembers how far it has read, so that a live run can be followed."""

    def __init__(self, path: Path, numbering: Numbering = AS_RECORDED) -> None:
        self.path, self._numbering = path, numbering
        self.cut = False  # the last line is incomplete
        self.damaged = 0  # how many whole lines could not be read
        self.ends_damaged = False  # the last whole line is one of them
        self._number = 1
        self._first_damaged: list[int] = []
        with self._opened() as file:
            self._first = file.readline(MAX_LINE_BYTES + 1)
            self.size = file.seek(0, 2)
        self.header, self._offset = _header(path, self._first), len(self._first)

    def was_deleted(self) -> bool:
        """Whether the file is gone, or has been cut back or replaced by a new one, since it was first read."""
        try:
            with self.path.open("rb") as file:
                return not file.readline(MAX_LINE_BYTES + 1).startswith(self._first) or file.seek(0, 2) < self._offset
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def damage(self) -> str | None:
        if not self.damaged:
            return None
        where = ", ".join(f"{number:,}" for number in self._first_damaged) + ", ..." * (self.damaged > _NAMED_LINES)
        return f"{counted(self.damaged, 'damaged line')} left out ({where})"

    def unread(
        self, depth: Depth = "whole", briefly: bool = False, wanted: Callable[[], slice] = lambda: slice(None)
    ) -> Iterator[list[Line]]:
        """The lines added since the last call, in batches.

        `briefly`: of the readings and curves well before the last reading, most is only checked to be JSON. So are the
        progress lines there, except those of each batch that are `wanted`.
        """
        for batch in self._batches(depth, briefly, wanted):
            yield list(map(self._renumbered, batch)) if self._numbering.shift else batch

    def _renumbered(self, line: Any) -> Any:
        if type(line) is EarlierProgress:
            return EarlierProgress(list(map(self._numbering.applied, line.rows)))
        return self._numbering.applied(line)

    def _batches(self, depth: Depth, briefly: bool, wanted: Callable[[], slice]) -> Iterator[list[Line]]:
        with self._opened() as file:
            size = file.seek(0, 2)  # a writer may go on adding
            if depth == "latest" and (setup := self._skip_to_last_reading(file, size)) is not None:
                yield setup
            last_reading = self._last_reading(file, size) if briefly and depth in ("whole", "outline") else 0
            file.seek(self._offset)
            if depth in ("ends", "latest") and size - self._offset > 3 * _SKIMMED_BYTES:
                yield self._piece(file, _SKIMMED_BYTES)
                file.seek(size - _SKIMMED_BYTES)
                file.readline(MAX_LINE_BYTES)
                self._offset = file.tell()
            self.cut = False
            while self._offset < size and not self.cut:
                before_reading = last_reading - self._offset
                if depth == "values":
                    yield self._piece(file, _PIECE_BYTES, _only_values)
                elif depth == "outline" and before_reading > 0:
                    yield self._piece(file, min(before_reading, 4 * _PIECE_BYTES), _outline)
                elif before_reading > _PIECE_BYTES:
                    yield self._piece(file, _PIECE_BYTES, functools.partial(_skimmed, wanted()))
                else:
                    yield self._piece(file, _PIECE_BYTES)

    def _last_reading(self, file: BinaryIO, size: int) -> int:
        """Where the line before it ends, or 0 if it is damaged or far from the end."""
        start = file.seek(max(self._offset, size - _SEARCHED_BYTES))
        tail = file.read(max(0, size - start))
        found = tail.rfind(_READING)
        return start + found if found > 0 and _decoded(tail[found + 1 :].partition(b"\n")[0]) else 0

    def _skip_to_last_reading(self, file: BinaryIO, size: int) -> list[Line] | None:
        """Or rather to the progress line before it. Gives the lines that say what was run, if it finds one."""
        tail_start = file.seek(max(self._offset - 1, size - _SKIMMED_BYTES))
        tail = file.read(_SKIMMED_BYTES)
        if (found := tail.rfind(b"\n[", 0, max(0, tail.rfind(_READING)))) < 0:
            return None
        file.seek(0)
        head = file.read(_SKIMMED_BYTES) if tail_start >= self._offset else b""
        if len(head) - head.rfind(b"\n") > _SKIMMED_BYTES / 2:  # so long a line may be past the limit
            return None
        self._offset = tail_start + found + 1
        return [line for text in re.findall(_SETUP_LINE, head + tail[:found]) for line in _decoded(text) or ()]

    def _piece(
        self, file: BinaryIO, size: int, decode: Callable[[bytes], list[Line]] = _decoder.decode_lines
    ) -> list[Line]:
        piece = file.read(size) + file.readline(MAX_LINE_BYTES + 1)
        last_line = piece.rfind(b"\n", 0, -1) + 1
        if len(piece) - last_line > MAX_LINE_BYTES:
            number = self._number + piece.count(b"\n", 0, last_line) + 1
            raise RecordError(f"{self.path}: line {number:,} is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        if not piece.endswith(b"\n") and _decoded(piece[last_line:]) is None:
            piece, self.cut = piece[:last_line], True  # it may still be being written
        self._offset += len(piece)
        before, self._number = self._number, self._number + _count(piece, "\n")
        self.ends_damaged = self.ends_damaged and not piece
        with contextlib.suppress(*_DAMAGE):
            return decode(piece)
        found: list[Line] = []
        for number, text in enumerate(piece.split(b"\n"), before + 1):
            if (known := _decoded(text)) is not None:
                found += known
                self.ends_damaged = False
            elif text.strip():
                self.damaged, self.ends_damaged = self.damaged + 1, True
                self._first_damaged += [number] * (self.damaged <= _NAMED_LINES)
        return found

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):  # reading a pipe could block for ever
                raise Unreadable(f"{self.path} is not a run record: it is not a plain file")
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise Unreadable(f"{self.path} can't be read: {error.strerror}") from None


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in _ARCHIVES


def identity_of(header: Header) -> bytes:
    """A key that is the same for every copy of one rank's record."""
    return msgspec.json.encode(msgspec.structs.replace(header, begun_again=None))


def _only_values(piece: bytes) -> list[Line]:
    texts = piece.split(b"\n")
    wanted = [text for text in texts if text.startswith(_VALUE_LINES) or not text.startswith((b"[", b'{"type":"'))]
    return _decoder.decode_lines(b"\n".join(wanted))


def _outline(piece: bytes) -> list[Line]:
    """Of the progress lines it has only the first after the warm-up, and the last."""
    texts = piece.split(b"\n")
    rows = (_decoder.decode(text) for text in texts if text.startswith(b"["))
    warm = itertools.islice((row for row in rows if type(row) is Progress and row.steps >= WARM_UP_STEPS), 1)
    last = next((text for text in reversed(texts) if text.startswith(b"[")), b"")
    wanted = [text for text in texts if not text.startswith(_DETAIL_LINES)]
    return [*warm, *_decoder.decode_lines(b"\n".join([*wanted, last]))]


def _skimmed(wanted: slice, piece: bytes) -> list[Any]:
    """Making the numbers of every progress line would be half of the work, and a rank keeps only a few hundred."""
    if wanted.step in (None, 1):
        return _brief_decoder.decode_lines(piece)
    texts = io.BytesIO(piece).readlines()
    progress = [text for text in texts if text[0] == _BRACKET]
    whole = b"".join(progress)
    # Two lines that have run together may still be JSON, but seldom with the right number of values.
    if not progress or _count(whole, ",") != len(progress) * progress[-1].count(b","):
        return _brief_decoder.decode_lines(piece)
    if len(_json_checker.decode_lines(whole)) != len(progress):
        raise ValueError("a progress line is broken in two")
    rows: list[Any] = [None] * len(progress)
    rows[wanted], rows[-1] = _decoder.decode_lines(b"".join(progress[wanted])), _decoder.decode(progress[-1])
    others = _brief_decoder.decode_lines(b"".join([text for text in texts if text[0] != _BRACKET]))
    if Progress in map(type, others):
        raise ValueError("a progress line is indented, or shares its line")
    return [EarlierProgress(rows), *others]


def _count(text: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))  # far faster than `bytes.count`


def _decoded(text: bytes) -> list[Line] | None:
    """None if the line is damaged. What a later release has added is ignored: an unknown type of line gives []."""
    try:
        value = msgspec.json.decode(text)
        if isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"] not in _TYPES:
            return []
        return [_decoder.decode(msgspec.json.encode(value[: len(Progress._fields)]) if type(value) is list else text)]
    except _DAMAGE:
        return None


def _header(path: Path, line: bytes) -> Header:
    if is_archive(path) and not line.startswith(b"{"):
        raise Unreadable(f"{path} is not a run record but an archive; unpack it first")
    if len(line) > MAX_LINE_BYTES:
        raise Unreadable(f"{path} is not a run record: line 1 is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    fields: Any = None
    with contextlib.suppress(*_DAMAGE):
        fields = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8))
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        cause = "its first line is not a record's header" if line else "it is empty"
        raise Unreadable(f"{path} is not a run record: {cause}")
    if isinstance(version := fields.get("version"), int | float) and version > VERSION:
        raise RecordError(
            f"{path} has format version {version}, and this otel-train reads up to version {VERSION}; upgrade it"
        )
    try:
        return msgspec.convert(fields, Header)
    except msgspec.ValidationError as error:
        raise Unreadable(f"{path} has a damaged header: {error}") from None
