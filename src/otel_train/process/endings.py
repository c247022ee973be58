"""How the process, or a block of it, ended."""

from __future__ import annotations

import sys
from collections.abc import Callable


def outcome(error: BaseException | None) -> tuple[str, str | None]:
    """The run's final state, and the name of the error behind it."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "completed", None
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed", type(error).__name__


def error_name(error: BaseException | None) -> str | None:
    return outcome(error)[1]


def uncaught_error() -> BaseException | None:
    """The interpreter keeps the last exception that it printed, so no excepthook is needed."""
    error: BaseException | None = getattr(sys, "last_value", None)
    return error


def at_child_exit(action: Callable[[], None]) -> None:
    """A forked `multiprocessing` child leaves by `os._exit`, which skips `atexit` but not these."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, action, exitpriority=0)
