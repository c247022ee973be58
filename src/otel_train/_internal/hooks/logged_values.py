"""Reports logged numbers, for the API and the adapters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

from otel_train._internal import readers
from otel_train._internal.core.figures.scalars import REDUCTIONS
from otel_train._internal.core.pending import Value
from otel_train._internal.runtime import runs


def log(values: Mapping[Any, Any], reduction: Literal["mean", "sum", "min", "max", "last"] | None = None) -> None:
    """Report what a framework logged as `training.scalar`. Whatever is not one number is skipped silently."""
    if reduction is not None and reduction not in REDUCTIONS:
        raise ValueError(f"log(reduction={reduction!r}): expected one of {', '.join(REDUCTIONS)}")
    emit_values(runs.emit.scalar, values, reduction)


def emit_values(
    emit: Callable[[str, Value, str | None], None], values: Mapping[Any, Any], reduction: str | None
) -> list[tuple[str, Any]]:
    """`emit` is an emitter's `log` or `scalar`. Returns the entries that are not one number."""
    skipped = []
    for name, value in readers.named(values):
        if (number := readers.read(value)) is None:
            skipped.append((name, value))
            continue
        emit(name, number, reduction)
        if runs.current.raising:
            runs.stop_if_nonfinite(number)
    return skipped
