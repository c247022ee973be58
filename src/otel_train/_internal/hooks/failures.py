"""Handles an exception of the script's as it passes through one of our wrappers."""

from __future__ import annotations

from otel_train._internal.host import tracebacks
from otel_train._internal.host.out_of_memory import allocator_message
from otel_train._internal.runtime import NonFiniteError, local, runs


def passing(error: BaseException) -> None:
    """Reports an out-of-memory error, and hides our frames from the traceback. Follow it with a bare `raise`."""
    local.thread.note_error(error)
    if (message := allocator_message(error)) is not None:
        runs.out_of_memory(message)
    if not isinstance(error, NonFiniteError):
        tracebacks.remove_our_frames(error)
