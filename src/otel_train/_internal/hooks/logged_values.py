"""Emits logged numbers, for the API and the adapters alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from otel_train._internal import readers
from otel_train._internal.core.pending import Value
from otel_train._internal.runtime import runs


def emit_values(
    emit: Callable[[str, Value, str | None], None], values: Mapping[Any, Any], reduction: str | None
) -> list[tuple[str, Any]]:
    """`emit` is an emitter's `log` or `scalar`. Gives back whatever is not one number."""
    skipped = []
    for name, value in readers.named(values):
        if (number := readers.read(value)) is None:
            skipped.append((name, value))
            continue
        emit(name, number, reduction)
        if runs.raising:
            runs.stop_if_nonfinite(number)
    return skipped
