"""Arithmetic on figures that may be unknown, which is None."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from otel_train._internal.schema.catalog import Metric


def mean(values: Sequence[float]) -> float | None:
    return sum(value / len(values) for value in values) if values else None  # divided first, so it can't overflow


_COMBINE: dict[str, Callable[[Any], Any]] = {"sum": sum, "mean": mean, "maximum": max, "minimum": min}


def across_ranks(metric: Metric, values: Iterable[float | None], *, need_all: bool = False) -> Any:
    """The job's figure from its ranks' values, combined as the catalog says.

    Ranks with no value are left out: in a pipeline only some see the batch. With `need_all` they make it unknown.
    """
    every = list(values)
    known = [value for value in every if value is not None]
    return None if not known or (need_all and len(known) < len(every)) else _COMBINE[metric.across_ranks](known)


def total(values: Iterable[float | None]) -> float | None:
    """Unknown if any part is."""
    every = list(values)
    known = [value for value in every if value is not None]
    return sum(known) if known and len(known) == len(every) else None


def ratio(amount: float | None, whole: float | None) -> float | None:
    return None if amount is None or whole is None or whole < 1e-9 else amount / whole
