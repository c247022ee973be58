"""Keeps our wrappers out of the script's tracebacks."""

from __future__ import annotations

from types import TracebackType

from otel_train._internal.host.stacks import is_in, is_ours


def remove_our_frames(error: BaseException) -> None:
    """For an `except` block that goes on with a bare `raise`. Python 3.10 puts that block's own frame back."""
    first = entry = error.__traceback__
    while entry is not None:
        entry.tb_next = _next_foreign(entry.tb_next)
        entry = entry.tb_next
    error.with_traceback(_next_foreign(first))


def _next_foreign(entry: TracebackType | None) -> TracebackType | None:
    """Skip our frames, and those that PyTorch adds when we redispatch an operator."""
    passed_on = False
    while entry is not None and (is_ours(entry.tb_frame) or (passed_on and is_in(entry.tb_frame, ("torch._ops",)))):
        entry, passed_on = entry.tb_next, True
    return entry
