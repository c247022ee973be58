"""Exceptions in PyTorch's wrappers: the script's own pass as they would without us, and one is ours."""

from __future__ import annotations

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.core.pending import Value
from otel_train._internal.hooks import failures
from otel_train._internal.runtime import runs


@dynamo.transparent
def passing(error: BaseException) -> None:
    if not dynamo.is_tracing():
        _passing(error)


_passing = dynamo.hidden(failures.passing)


@dynamo.hidden
def stop_if_nonfinite(latest: Value | None) -> None:
    runs.stop_if_nonfinite(latest)
