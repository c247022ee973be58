"""Reports checkpoints with their path and size, for the hooks and the API."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from time import perf_counter
from typing import Any, Literal

from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.core.saves.files import folder_size, is_url, stamp_of
from otel_train._internal.hooks.scopes import marked
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import catalog
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import is_allowed, redacted_path, without_credentials

_PATH_LIBRARIES = ("etils", "upath", "cloudpathlib", "py", "_pytest")


def path_of(target: Any) -> str | None:
    """None for a path class of the script's own: calling its `__fspath__` might have side effects."""
    kind = type(target)
    if issubclass(kind, PurePath):
        return PurePath.__str__(target)
    if issubclass(kind, str | bytes):
        return os.fsdecode(target)
    return str(target) if hasattr(kind, "__fspath__") and kind.__module__.partition(".")[0] in _PATH_LIBRARIES else None


def starting(operation: str, path: str | None) -> Checkpoint:
    shown = None if path is None else printable(_shown(path), 1024)
    return Checkpoint(
        perf_counter(), operation=operation, path=shown, background=local.thread is not runs.training_thread
    )


def _shown(path: str) -> str:
    if not is_url(path):
        with contextlib.suppress(OSError):  # the working directory is gone
            path = str(Path(path).absolute())
    safe = redacted_path(path)
    return without_credentials(path) if safe != path and is_allowed(catalog.PATH, runs.settings().allow) else safe


def checkpoint(
    path: object, operation: Literal["save", "load"] = "save", *, sized: bool = True
) -> AbstractContextManager[None]:
    """Report the block as one checkpoint. With `sized`, its size is that of the file or folder at the end."""
    if operation not in ("save", "load"):
        raise ValueError(f"checkpoint(operation={operation!r}): expected save or load")
    return recorded(operation, path, sized)


@contextlib.contextmanager
def recorded(operation: str, target: object, sized: bool = True) -> Iterator[None]:
    """Report the block as one save or load. Any others inside it are part of it."""
    scope = starting(operation, path := path_of(target))
    scope.holds_weights = True  # the script or its trainer says so
    with marked(scope):
        yield
        note_result(scope, path, size_of(path) if sized else None, is_closed=False)


def note_result(checkpoint: Checkpoint, path: str | None, size: int | None, is_closed: bool) -> None:
    """What a report needs to find a save again, and to know whether it is good."""
    is_save = checkpoint.operation == "save"
    checkpoint.size, checkpoint.stamp = size, stamp_of(path, is_closed or not is_save)
    # The weights may have moved on since a save in the background began.
    if (
        is_save
        and not checkpoint.background
        and checkpoint.blocked_until is None
        and runs.from_hooks.weights_are_finite
    ):
        checkpoint.finite = runs.from_hooks.weights_are_finite(size or 0)


def at(operation: str, argument: str) -> Callable[[dict[str, Any]], AbstractContextManager[None]]:
    """A scope for `Probe.surround`, for a function whose `argument` is the checkpoint's path."""
    return lambda given: recorded(operation, given[argument])


def size_of(path: str | None) -> int | None:
    """Bytes in the file or under the folder. Measured right away, since scripts often rename what they save."""
    if path is None:
        return None
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_size
        # Thousands of ranks must not all list one shared folder.
        if not stat.S_ISDIR(status.st_mode) or ((reporting := runs.current.reporting) and reporting.rank):
            return None
        return folder_size(path)
    except (OSError, ValueError):
        return None
