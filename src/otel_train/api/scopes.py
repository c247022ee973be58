"""`epoch`, `evaluation` and `checkpoint`. Each is a context manager, and a decorator too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from time import perf_counter
from typing import Literal

from otel_train import checkpoint_files
from otel_train.api.open_step import suspended
from otel_train.core.facts import SCOPE_BEGIN, SCOPE_END
from otel_train.core.records import Epoch, Evaluation, Interval
from otel_train.diagnostics import warn_once
from otel_train.process.endings import error_name
from otel_train.session import local, session


@contextlib.contextmanager
def epoch() -> Iterator[None]:
    """Mark one pass over the training data. Once this is used, a run's epochs are no longer inferred."""
    with _marked(Epoch(perf_counter())):
        yield


@contextlib.contextmanager
def evaluation() -> Iterator[None]:
    """Mark an evaluation. Nothing inside counts as training, and its time is left out of the throughput."""
    scope = Evaluation(perf_counter())
    scope.background = session.reporting is not None and local.thread is not session.owner
    with _marked(scope), suspended():
        yield


@contextlib.contextmanager
def checkpoint(
    path: str | os.PathLike[str] | None = None, *, operation: Literal["save", "load"] = "save"
) -> Iterator[None]:
    """Mark the saving or loading of a checkpoint. Its size is that of the file or folder at the end."""
    if not session.enabled:
        yield
        return
    if operation not in ("save", "load"):
        warn_once(f"checkpoint(operation={operation!r}) is not recorded: expected save or load")
        yield
        return
    location = checkpoint_files.path_of(path)
    if location is None and path is not None:
        warn_once(f"checkpoint() takes a path, not a {type(path).__name__}; recording it without one")
    scope = checkpoint_files.starting(operation, location)
    with _marked(scope):
        yield
        scope.size = checkpoint_files.size_of(location)


@contextlib.contextmanager
def _marked(scope: Interval) -> Iterator[None]:
    session.tell((SCOPE_BEGIN, scope))
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:
        scope.error = error_name(error)
        raise
    finally:
        session.tell((SCOPE_END, scope, perf_counter()))
