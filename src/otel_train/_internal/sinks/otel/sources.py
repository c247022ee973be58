"""The runs whose metrics are exported. A finished run stays for a while, so that its last values are read."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from otel_train._internal.schema.catalog import Metric
from otel_train._internal.sinks.points import Attributes, Point

_LINGER_SECONDS = 300.0
_MAX_FINISHED_RUNS = 64

Source: TypeAlias = Callable[[], Iterable[Point]]
Value: TypeAlias = tuple[Metric, float, Attributes]


class Sources:
    def __init__(self) -> None:
        self._sources: dict[Source, tuple[Attributes, float]] = {}  # replaced whole, since other threads read it

    def add(self, source: Source, common: Attributes) -> None:
        now = time.monotonic()
        kept = [(old, entry) for old, entry in self._sources.items() if entry[1] > now and entry[0] != common]
        self._sources = {**dict(kept[-_MAX_FINISHED_RUNS:]), source: (common, math.inf)}

    def retire(self, source: Source) -> None:
        if source in self._sources:  # a slow start's is replaced by its run's
            self._sources = {**self._sources, source: (self._sources[source][0], time.monotonic() + _LINGER_SECONDS)}

    def runs(self) -> list[tuple[Source, Attributes]]:
        """Oldest first."""
        return [(source, common) for source, (common, until) in self._sources.items() if until > time.monotonic()]

    def values(self) -> Iterator[Value]:
        for run in self.runs():
            yield from values_of(*run)


def values_of(source: Source, common: Attributes) -> Iterator[Value]:
    return ((metric, value, {**common, **own}) for metric, value, own in source() if value is not None)
