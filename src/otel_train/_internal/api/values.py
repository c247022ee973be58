"""`log`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from otel_train._internal.core.figures.scalars import REDUCTIONS
from otel_train._internal.hooks.logged_values import emit_values
from otel_train._internal.runtime import runs
from otel_train._internal.util.diagnostics import warn_once


def log(
    values: Mapping[Any, Any] | None = None,
    /,
    *,
    reduction: Literal["mean", "sum", "min", "max", "last"] | None = None,
    **named: Any,
) -> None:
    """Report numbers: `log(loss=loss, accuracy=0.9)` or `log({"val/acc@1": 0.9}, reduction="mean")`.

    Tensors are read without waiting for the device. With a reduction, the values of one name are combined
    over the epoch, and the result is reported at its end.
    """
    if not runs.enabled:
        return
    if reduction is not None and not (isinstance(reduction, str) and reduction in REDUCTIONS):
        warn_once(f"log(reduction={reduction!r}) is skipped: expected one of {', '.join(REDUCTIONS)}", "reduction")
        return
    if isinstance(values, Mapping):
        _log_all(values, reduction)
    elif values is not None:
        warn_once(f"log() takes keywords or a mapping of names to numbers; skipping a {type(values).__name__}")
    _log_all(named, reduction)


def _log_all(values: Mapping[Any, Any], reduction: str | None) -> None:
    for name, value in emit_values(runs.emit.log, values, reduction):
        warn_once(
            f"log() skips whatever is not one number, such as {name[:80]!r}, a {type(value).__name__}", "not a number"
        )
