"""States logged numbers, for the API and the trainers' adapters alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_train._internal import readers
from otel_train._internal.runtime import session


def emit_values(kind: int, values: Mapping[Any, Any], reduction: str | None) -> list[tuple[str, Any]]:
    """As facts of that kind. Gives back whatever is not one number."""
    skipped = []
    for name, value in readers.named(values):
        if (reading := readers.read(value)) is None:
            skipped.append((name, value))
            continue
        session.tell((kind, name, reading, reduction))
        if session.raising:
            session.stop_if_nonfinite(reading)
    return skipped
