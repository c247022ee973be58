"""Emits the beginning and the end of an epoch, an evaluation or a checkpoint, for the API and the adapters alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter

from otel_train._internal.core.intervals import Evaluation, Scope
from otel_train._internal.host.endings import error_name
from otel_train._internal.runtime import local, runs


@contextlib.contextmanager
def marked(scope: Scope) -> Iterator[None]:
    runs.emit.scope_begin(scope)
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:
        scope.error = error_name(error)
        raise
    finally:
        runs.emit.scope_end(scope, perf_counter())


def evaluating() -> AbstractContextManager[None]:
    background = runs.active_run is not None and local.thread is not runs.training_thread
    return marked(Evaluation(perf_counter(), background=background))
