"""The FLOPs of one call, some of which may be known only later."""

from __future__ import annotations

from collections import Counter

from otel_train._internal.core.pending import Pending, Value, is_ready, value_of


class Count(Pending):
    def __init__(self) -> None:
        self.forward: Counter[str | None] = Counter()  # by compute type
        self.backward = 0
        self.unknown: str | None = None  # the reason, if it can't be counted
        self.closed = False  # nothing more will be added
        self.typical = True  # other calls of this shape can be expected to cost the same
        self.masked_out: list[tuple[float, Value]] = []  # FLOPs for each pair of positions, and pairs
        self.recomputed: list[Count] = []  # each holds the backward cost of a reentrant checkpoint or a custom function

    def add(self, other: Count, times: int = 1) -> None:
        for kind, flops in other.forward.items():
            self.forward[kind] += flops * times
        self.backward += other.backward * times
        self.unknown = self.unknown or other.unknown

    @property
    def compute_type(self) -> str | None:
        return max(self.forward, key=self.forward.__getitem__, default=None)

    @property
    def packed(self) -> bool:
        return any(value_of(pairs) for _, pairs in self.masked_out)

    def poll(self) -> bool:
        if self.ready or not self.closed:
            return self.ready
        parts = [*((-flops, pairs) for flops, pairs in self.masked_out), *((1.0, each) for each in self.recomputed)]
        if not all(is_ready(reading) for _, reading in parts):
            return False
        for each in self.recomputed:
            self.unknown, self.typical = self.unknown or each.unknown, self.typical and each.typical
        amounts = [factor * value for factor, reading in parts if (value := value_of(reading)) is not None]
        if len(amounts) < len(parts):
            self.unknown = self.unknown or "an attention mask could not be read"
        if self.unknown is None:
            self.value = float(sum(self.forward.values()) + self.backward + sum(amounts))
        self.ready = True
        return True
