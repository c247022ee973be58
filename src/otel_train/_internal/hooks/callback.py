"""The base of every framework's callback, and the guard that keeps its errors from the script."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from otel_train._internal.hooks.fit import Fit
from otel_train._internal.runtime import NonFiniteError
from otel_train._internal.util.diagnostics import fault

_Method = TypeVar("_Method", bound=Callable[..., None])


class FitCallback:
    """Holds the `Fit` that a callback reports to. List it before the framework's own base class."""

    fit: Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Launchers and tuners copy a trainer's callbacks. A copy is a new callback, with no fit."""
        return type(self), ()

    def end_fit(self, error: BaseException | None = None, reason: str | None = None) -> None:
        """End `fit`, if there is one, and set it to None. The arguments are those of `Fit.end`."""
        fit, self.fit = self.fit, None
        if fit is not None:
            fit.end(error, reason)


def guarded(method: _Method) -> _Method:
    """Decorates a method of a `FitCallback`. An error in it ends the fit with one warning, and training goes on."""

    @functools.wraps(method)
    def safe(callback: FitCallback, /, *args: Any, **kwargs: Any) -> None:
        try:
            method(callback, *args, **kwargs)
        except NonFiniteError:
            raise
        except Exception as error:
            with contextlib.suppress(Exception):
                callback.end_fit()
            fault("the trainer's callback", error)

    return cast(_Method, safe)
