"""Reads and formats a thread's stack, and tells from it what the thread is doing."""

from __future__ import annotations

import functools
import gc
import inspect
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from otel_train._internal.util import background
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted_path

WAITING_FOR = "Waiting for "  # begins the line of a stack after which a loader worker's frames come
_MAX_FRAMES = 60
_ONCE = ((),)
_Item = TypeVar("_Item")
_OUR_FOLDER = __file__.rpartition("_internal")[0]
_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch.profiler",  # no compiler, but writing a trace can take as long
    "torch.utils.cpp_extension",
    "triton.compiler",
    "jax._src.compiler",
    "jax._src.interpreters.mlir",
    "jax._src.interpreters.partial_eval",
)
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
_SPAWNERS = ("multiprocessing.process", "torch.multiprocessing.spawn")
_FRAME = r'^ *File "(.*)", line (\d{1,10}),? in (.*)$'  # faulthandler leaves out the comma
_LIBRARY = r"[/\\](site-packages|dist-packages|lib[/\\]python[\d.]+|otel_train[/\\]_internal)[/\\]|^<frozen"
_PHASES = {("torch.optim.optimizer", "wrapper"): "optimizer", ("otel_train._internal.api.steps", "_steps"): "data"}


class Line(NamedTuple):
    file: str
    number: int
    function: str


def frames_of(thread: int | None) -> list[FrameType]:
    """Outermost first. None for a thread that has ended."""
    frames = frames_up_to(_innermost_frames().get(thread or 0))
    # A caller that held its own frame would make a cycle, and keep the script's tensors alive.
    while frames and is_ours(frames[-1]) and thread == background.thread_id():
        frames.pop()
    return frames


def _innermost_frames() -> dict[int, FrameType]:
    return _uninterrupted(starmap(sys._current_frames, _ONCE))[0]


def _uninterrupted(items: Iterator[_Item]) -> list[_Item]:
    """With the garbage collector off. All of it is native code, so no other thread can run and see that.

    Python 3.11 may collect while it makes a frame's object. A finalizer that then lets go of the GIL leaves it with a
    frame that is gone, or holding a lock that every thread needs.
    """
    was_on = gc.isenabled()
    guarded: Iterator[Any] = chain(starmap(gc.disable, _ONCE), items, starmap(gc.enable, _ONCE))
    try:
        return list(filter(None, chain.from_iterable(map((items, guarded).__getitem__, starmap(gc.isenabled, _ONCE)))))
    except BaseException:  # an audit hook has refused
        if was_on:
            gc.enable()
        raise


def main_frames() -> list[FrameType]:
    # Under gevent the main thread's `ident` is a greenlet's.
    return frames_of(background.thread_id() if background.on_main_thread() else threading.main_thread().ident)


def frames_up_to(frame: FrameType | None) -> list[FrameType]:
    callers: Iterator[Any] = accumulate(repeat("f_back"), getattr, initial=frame)
    return [] if frame is None else _uninterrupted(takewhile(bool, callers))[::-1]


def is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)


def is_library(file: object) -> bool:
    return type(file) is not str or bool(re.search(_LIBRARY, file))


def is_ours(frame: FrameType) -> bool:
    """By its file, since our `Module.__call__` has PyTorch's globals."""
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


def line_of(frame: FrameType, number: int) -> Line:
    return Line(frame.f_code.co_filename, number, frame.f_code.co_name)


def formatted(frames: Iterable[tuple[FrameType, int]]) -> str:
    return as_text(line_of(frame, number) for frame, number in frames)


def as_text(stack: Iterable[Line]) -> str:
    """A traceback with no source lines: they may hold secrets, and the file system may be what hangs."""
    lines = ['  File "{}", line {}, in {}'.format(*line) for line in stack if not line.file.startswith(_OUR_FOLDER)]
    if len(lines) > _MAX_FRAMES:
        kept = _MAX_FRAMES // 2
        lines[kept:-kept] = [f"  ... {len(lines) - 2 * kept} more"]
    return "\n".join(printable(redacted_path(line), 400) for line in lines)


def lines_in(stack: str) -> list[Line]:
    return [Line(file, int(number), function) for file, number, function in re.findall(_FRAME, stack, re.MULTILINE)]


def users_line(stack: str) -> str | None:
    """The innermost frame of a formatted stack that is in the user's code, and not in a library.

    Where a worker's frames follow the thread's, only those count.
    """
    stack = stack[-30_000:]
    lines = lines_in(stack.rpartition(f"\n  {WAITING_FOR}")[2]) or lines_in(stack)
    own = [line for line in lines if not re.search(_LIBRARY, line.file)] or lines
    return "{}:{}, in {}".format(*own[-1]) if own else None


def awaited_worker(stack: str) -> str | None:
    """The line of a formatted stack that names it."""
    found = re.search(f"^  ({WAITING_FOR}.*)", stack, re.MULTILINE)
    return found[1] if found else None


def joins_a_child(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "join" and is_in(frame, _SPAWNERS) for frame in frames)


def phase_of(frames: list[FrameType]) -> str | None:
    """For the phases that no hook marks while they last."""
    keys = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in reversed(frames))
    return next((_PHASES[key] for key in keys if key in _PHASES), None)


def is_debugging(frames: list[FrameType]) -> bool:
    """Stopped at a prompt, which is not the same as running under a debugger."""
    return any(
        frame.f_code.co_name in ("interaction", "do_wait_suspend") and is_in(frame, _DEBUGGERS) for frame in frames
    )


def any_is_compiling() -> bool:
    """On any thread, since a backward pass is compiled on autograd's own."""
    return any(is_in(frame, _COMPILERS) for top in _innermost_frames().values() for frame in frames_up_to(top))


def is_in_a_handler(frame: FrameType | None) -> bool:
    """Only one that has interrupted a hook of ours. `frame` is the script's innermost."""
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    while frame is not None and not is_ours(frame):
        # A handler may have put the default back first, or have deleted its arguments. Few do both.
        if frame.f_code in installed or _was_given_its_caller(frame):
            return True
        frame = frame.f_back
    return False


def _code_of(handler: object) -> CodeType | None:
    if type(handler) is functools.partial:
        handler = handler.func
    if inspect.ismethod(handler):
        handler = handler.__func__
    return handler.__code__ if inspect.isfunction(handler) else None


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler's last argument is the frame that it has interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if type(more) is tuple else ())]
    return frame.f_back is not None and any(each is frame.f_back for each in given)
