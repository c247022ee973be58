"""Throughput over recent steps and over the whole run, warm-up left out of both."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from otel_train._internal.core.eta import Pace
from otel_train._internal.schema.thresholds import WARM_UP_STEPS

WINDOW_SECONDS = 30.0
WINDOW_STEPS = 10
_MARK_SECONDS = 1.0


class Rates(NamedTuple):
    """Per second; None where unknown."""

    steps: float | None = None
    samples: float | None = None
    tokens: float | None = None
    flops: float | None = None


class _Mark(NamedTuple):
    steps: int
    seconds: float
    samples: float
    tokens: float
    flops: float
    flop_seconds: float


class Totals:
    """Running totals, with a snapshot every second for the moving window."""

    def __init__(self) -> None:
        self.steps = self.steps_with_flops = 0
        self.calls = 0  # fewer than the steps where several are run as one
        self.seconds = self.samples = self.tokens = self.flops = self._flop_seconds = 0.0
        self._warm_up: list[_Mark] = []
        self._marks: deque[_Mark] = deque()
        self._next_mark = 0.0
        self._pace = Pace()

    def add(self, steps: int, seconds: float, samples: float | None, tokens: float | None, flops: float | None) -> None:
        self.calls += 1
        self.steps += steps
        self.seconds += seconds
        if samples:
            self.samples += samples
        if tokens:
            self.tokens += tokens
        if flops is not None:
            self.steps_with_flops += steps
            self.flops += flops
            self._flop_seconds += seconds
        if self.calls <= WARM_UP_STEPS:
            self._warm_up.append(self._mark())
            self._pace.start_from(self.steps, self.seconds)
        elif self.seconds >= self._next_mark:
            self._next_mark = self.seconds + _MARK_SECONDS
            self._marks.append(self._mark())
            self._pace.reach(self.steps, self.seconds)
            while len(self._marks) > 1 and self._fills_window(self._marks[1]):
                self._marks.popleft()

    def overall(self, first_step_counts: bool) -> Rates:
        if self.calls < 2:
            return self._since(_Mark(0, 0.0, 0.0, 0.0, 0.0, 0.0)) if first_step_counts else Rates()
        return self._since(self._warm_up[min(WARM_UP_STEPS, self.calls // 2) - 1])

    def recent(self, first_step_counts: bool) -> Rates:
        if self._marks and self._fills_window(self._marks[0]):
            return self._since(self._marks[0])
        return self.overall(first_step_counts)

    def seconds_per_step(self, first_step_counts: bool) -> float | None:
        rate = self.overall(first_step_counts).steps
        return self._pace.seconds_per_step or (1 / rate if rate else None)

    def _fills_window(self, mark: _Mark) -> bool:
        return self.seconds - mark.seconds >= WINDOW_SECONDS and self.steps - mark.steps >= WINDOW_STEPS

    def _mark(self) -> _Mark:
        return _Mark(self.steps, self.seconds, self.samples, self.tokens, self.flops, self._flop_seconds)

    def _since(self, mark: _Mark) -> Rates:
        seconds = self.seconds - mark.seconds
        return Rates(
            _rate(self.steps - mark.steps, seconds),
            _rate(self.samples - mark.samples, seconds),
            _rate(self.tokens - mark.tokens, seconds),
            _rate(self.flops - mark.flops, self._flop_seconds - mark.flop_seconds),
        )


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if amount > 0 and seconds > 0 else None
