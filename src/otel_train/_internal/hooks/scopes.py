"""States where an interval begins and ends, for the API and the trainers' adapters alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter

from otel_train._internal.core.facts import SCOPE_BEGIN, SCOPE_END
from otel_train._internal.core.intervals import Evaluation, Interval
from otel_train._internal.host.endings import error_name
from otel_train._internal.runtime import local, session


@contextlib.contextmanager
def marked(scope: Interval) -> Iterator[None]:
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


def evaluating() -> AbstractContextManager[None]:
    background = session.reporting is not None and local.thread is not session.training_thread
    return marked(Evaluation(perf_counter(), background=background))
