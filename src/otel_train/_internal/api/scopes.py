"""`epoch`, `evaluation` and `checkpoint`. Each is a context manager, and a decorator too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from time import perf_counter
from typing import Literal

from otel_train._internal.api.open_step import suspended
from otel_train._internal.core.intervals import Epoch
from otel_train._internal.hooks import checkpoint_files, scopes
from otel_train._internal.runtime import runs
from otel_train._internal.util.diagnostics import warn_once


@contextlib.contextmanager
def epoch() -> Iterator[None]:
    """Mark one pass over the training data. Once this is used, a run's epochs are no longer inferred."""
    with scopes.marked(Epoch(perf_counter())):
        yield


@contextlib.contextmanager
def evaluation() -> Iterator[None]:
    """Mark an evaluation. Nothing inside counts as training, and its time is left out of the throughput."""
    with scopes.evaluation(), suspended():
        yield


@contextlib.contextmanager
def checkpoint(
    path: str | os.PathLike[str] | None = None, *, operation: Literal["save", "load"] = "save"
) -> Iterator[None]:
    """Mark the saving or loading of a checkpoint. Its size is that of the file or folder at the end."""
    if not runs.enabled:
        yield
        return
    if operation not in ("save", "load"):
        warn_once(f"checkpoint(operation={operation!r}) is not recorded: expected save or load", "operation")
        yield
        return
    location = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
    if location is None and path is not None:
        warn_once(f"checkpoint() takes a path, not a {type(path).__name__}; recording it without one")
    with checkpoint_files.recorded(operation, location):
        yield
