"""What the wrappers of PyTorch's functions share. The script's exceptions pass through them unchanged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.pending import Value
from otel_train._internal.hooks import failures
from otel_train._internal.runtime import runs

_passing = dynamo.hidden(failures.passing)


@dynamo.transparent
def passing(error: BaseException) -> None:
    """For a wrapper's `except` block, just before it raises the script's exception again."""
    if not dynamo.is_tracing():
        _passing(error)


@dynamo.hidden
def stop_if_nonfinite(latest: Value | None) -> None:
    runs.stop_if_nonfinite(latest)


def followed_by(original: Callable[..., Any], after: Callable[[Any, Any], None]) -> Callable[..., Any]:
    """A wrapper that calls `after(first_argument, result)` when the original returns, unless Dynamo is tracing."""

    @dynamo.transparent
    @stands_for(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            passing(error)
            raise
        if not dynamo.is_tracing():
            after(args[0] if args else None, result)
        return result

    return wrapper
