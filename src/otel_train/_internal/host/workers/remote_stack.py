"""Reads the Python stack of a child process out of its memory, as py-spy does. For Linux.

The child takes no part, so it may hold the GIL or be stuck in the kernel. A signal would cut its system call short, and
a thread in it would need the GIL. py-spy itself is no ancestor of the child, so Ubuntu's Yama would refuse it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple, TypeVar

from otel_train._internal.host import stacks
from otel_train._internal.host.stacks import Line
from otel_train._internal.util import background

_ANSWER_SECONDS = 2.0
_TRIES, _RETRY_SECONDS = 20, 0.002  # a child that runs Python changes its frames while they are read
_MAX_SHIFTS = 256
_MAX_LINKS, _MAX_BYTES, _SEARCHED_BYTES = 2048, 2**20, 2**14
_NEXT_THREAD, _TYPE, _LENGTH, _STRING_FLAGS, _BYTES = 8, 8, 16, 32, 32  # offsets that every release has
_ASCII_FLAG, _ENCODINGS = 64, {1: "latin-1", 2: "utf-16", 4: "utf-32"}
_TAG_BITS = 3  # of a frame's pointer to its code, from Python 3.14
_Result = TypeVar("_Result")


class _FrameLayout(NamedTuple):
    """Offsets in CPython's structures on a 64-bit machine."""

    innermost: tuple[int, ...]  # the pointers that lead there from the thread's state
    caller: int
    code: int
    instruction: int


_FRAME = {
    (3, 10): _FrameLayout((24,), 24, 32, 96),
    (3, 11): _FrameLayout((56, 8), 48, 32, 56),
    (3, 12): _FrameLayout((56, 0), 8, 0, 56),
}.get(sys.version_info[:2], _FrameLayout((72,), 8, 0, 56))


class _Layout(NamedTuple):
    """The offsets that are found by looking for known values in this process, which runs the same interpreter."""

    interpreter: int  # the address of the pointer to it
    newest_thread: int
    file: int
    function: int
    first_line: int
    line_table: int


class _Memory:
    def __init__(self, descriptor: int, shift: int) -> None:
        """`shift` is how much higher than ours that process has loaded the interpreter."""
        self._descriptor, self._shift = descriptor, shift

    def read(self, address: int, size: int) -> bytes:
        if size > _MAX_BYTES:
            raise ValueError
        return os.pread(self._descriptor, size, address)

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), sys.byteorder)

    def offset_of(self, number: int, start: int, size: int = 8) -> int:
        return self.read(start, _SEARCHED_BYTES).index(number.to_bytes(size, sys.byteorder))

    def first_stack(self, layout: _Layout) -> list[Line]:
        interpreter = self.number(layout.interpreter + self._shift)
        *_, oldest = self._linked(self.number(interpreter + layout.newest_thread), _NEXT_THREAD)
        return self.stack(oldest, layout)

    def stack(self, thread: int, layout: _Layout) -> list[Line]:
        innermost = functools.reduce(lambda address, offset: self.number(address + offset), _FRAME.innermost, thread)
        places = [
            (self.number(frame + _FRAME.code) & ~_TAG_BITS, self.number(frame + _FRAME.instruction))
            for frame in self._linked(innermost, _FRAME.caller)
        ]
        lines = [self._line(code, at, layout) for code, at in reversed(places) if self._is_a(CodeType, code)]
        if not lines:
            raise ValueError
        return [line for line in lines if line.number and line.file != "<shim>"]  # the others are CPython's own

    def _linked(self, address: int, link: int) -> Iterator[int]:
        for _ in range(_MAX_LINKS):
            if not address:
                return
            yield address
            address = self.number(address + link)
        raise ValueError

    def _is_a(self, kind: type, address: int) -> bool:
        return bool(address) and self.number(address + _TYPE) == id(kind) + self._shift

    def _line(self, code: int, instruction: int, layout: _Layout) -> Line:
        if not self._is_a(bytes, table := self.number(code + layout.line_table)):
            raise ValueError
        twin = _known_code().replace(
            co_firstlineno=self.number(code + layout.first_line, 4),
            co_linetable=self.read(table + _BYTES, self.number(table + _LENGTH)),
        )
        # Python 3.10 counts instructions of two bytes. Later releases point at one, behind the code's own fields.
        at = 2 * (instruction % 2**32) if sys.version_info < (3, 11) else instruction - code - CodeType.__basicsize__
        (number,) = (number for start, end, number in twin.co_lines() if start <= at < end)
        file, function = (self._string(self.number(code + offset)) for offset in (layout.file, layout.function))
        return Line(file, number or 0, function)

    def _string(self, address: int) -> str:
        flags, length = self.number(address + _STRING_FLAGS, 1), self.number(address + _LENGTH)
        width, sample = flags >> 2 & 7, bytes([97 if flags & _ASCII_FLAG else 233] * 2).decode("latin-1")
        header = sys.getsizeof(sample) - len(sample) - 1
        return self.read(address + header, length * width).decode(_ENCODINGS[width], "replace")


class Reader:
    def __init__(self) -> None:
        self._layout: _Layout | None = None
        self._shifts: dict[int, int] = {}
        self._latest: tuple[int, background.Event] | None = None  # this process, and the end of its latest read

    def stack_of(self, pid: int) -> list[Line] | None:
        """That of its first thread, outermost first. Read on a thread, since a hung file system can lock its memory."""
        is_stuck = self._latest and self._latest[0] == os.getpid() and not self._latest[1].is_set()
        if is_stuck or sys.platform != "linux":
            return None
        answers: list[list[Line]] = []
        with contextlib.suppress(RuntimeError, AttributeError):  # the interpreter is exiting, or is not CPython
            asker = background.thread_id(), _pointer("PyThreadState_Get")
            self._latest = os.getpid(), background.start(lambda: self._read(pid, asker, answers), "otel-train-worker")
            self._latest[1].wait(_ANSWER_SECONDS)
        return answers[0] if answers else None

    def stack_here(self, pid: int) -> list[Line] | None:
        """For a thread that may hang, and reads often. The first read proves the layout, on a thread."""
        if self._layout is None:
            return self.stack_of(pid)
        with contextlib.suppress(Exception):
            if pid not in self._shifts:
                self._shifts = {**dict(list(self._shifts.items())[-_MAX_SHIFTS:]), pid: _shift_of(pid)}
            with _memory_of(pid, self._shifts[pid]) as memory:
                return _retried(functools.partial(memory.first_stack, self._layout))
        return None

    def _read(self, pid: int, asker: tuple[int, int], answers: list[list[Line]]) -> None:
        with contextlib.suppress(Exception), _memory_of(pid) as memory:  # it has gone, or this is not allowed
            layout = self._layout = self._layout or _retried(lambda: _proven_layout(*asker))
            answers.append(_retried(functools.partial(memory.first_stack, layout)))


stack_of = Reader().stack_of


def _retried(read: Callable[[], _Result]) -> _Result:
    for _ in range(_TRIES - 1):
        with contextlib.suppress(OSError, ValueError, KeyError, OverflowError):
            return read()
        background.sleep(_RETRY_SECONDS)
    return read()


@contextlib.contextmanager
def _memory_of(pid: int, shift: int | None = None) -> Iterator[_Memory]:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        yield _Memory(memory.fileno(), _shift_of(pid) if shift is None else shift)


def _shift_of(pid: int) -> int:
    ours = _mappings(os.getpid())
    file = next(file for start, end, file in ours if start <= id(CodeType) < end)
    here, there = (min(start for start, _, each in mapped if each == file) for mapped in (ours, _mappings(pid)))
    return there - here


def _mappings(pid: int) -> list[tuple[int, int, list[bytes]]]:
    """The start, the end, and the file's device and inode."""
    with open(f"/proc/{pid}/maps", "rb") as maps:
        rows = [(line[: line.index(b" ")].split(b"-"), line.split()[3:5]) for line in maps]
    return [(int(start, 16), int(end, 16), file) for (start, end), file in rows]


def _proven_layout(thread: int, state: int) -> _Layout:
    """Raises unless it gives the true stack of that waiting thread of ours. So another build of Python gets none."""
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.PyDLL(None), "_PyRuntime"))
    interpreter, code = _pointer("PyInterpreterState_Main"), _known_code()
    with _memory_of(os.getpid()) as memory:
        layout = _Layout(
            interpreter=runtime + memory.offset_of(interpreter, runtime),
            newest_thread=memory.offset_of(_pointer("PyInterpreterState_ThreadHead", interpreter), interpreter),
            file=memory.offset_of(id(code.co_filename), id(code)),
            function=memory.offset_of(id(code.co_name), id(code)),
            first_line=memory.offset_of(code.co_firstlineno, id(code), 4),
            line_table=memory.offset_of(id(code.co_linetable), id(code)),
        )
        if memory.stack(state, layout) != [stacks.line_of(each, each.f_lineno) for each in stacks.frames_of(thread)]:
            raise ValueError
    return layout


def _pointer(function: str, *pointers: int) -> int:
    """The result of a function of Python's C API."""
    call = ctypes.PyDLL(None)[function]
    call.restype = ctypes.c_void_p
    return int(call(*map(ctypes.c_void_p, pointers)))


@functools.cache
def _known_code() -> CodeType:
    return (lambda: None).__code__.replace(co_firstlineno=0x12345678)
