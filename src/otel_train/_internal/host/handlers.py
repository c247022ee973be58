"""Tells whether code is running in a signal handler, which Python calls between any two instructions."""

from __future__ import annotations

import functools
import inspect
import signal
from types import CodeType, FrameType

from otel_train._internal.host.stacks import is_ours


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
