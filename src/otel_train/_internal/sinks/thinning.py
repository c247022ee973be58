"""Which intervals get a span. Counters count every step, but a span for each would cost too much."""

from __future__ import annotations

import math

from otel_train._internal.core.intervals import Step
from otel_train._internal.schema.thresholds import FIRST_STEPS
from otel_train._internal.util.rate_limit import RateLimit

STEP_SPACING_SECONDS = 10.0
BURST = 500
PER_SECOND = 5.0
# A big job's ranks send nearly the same spans, so all but a few send far fewer.
TALKING_RANKS = 8
QUIET_BURST = 10
QUIET_PER_SECOND = 1 / 60
QUIET_CURVE_DETAIL = 0.1


def is_quiet(rank: int, world_size: int) -> bool:
    """The ranks that are not quiet are spread evenly, over machines and pipeline stages."""
    return rank % math.ceil(world_size / TALKING_RANKS) != 0


def span_limit(quiet: bool) -> RateLimit:
    return RateLimit(QUIET_BURST, QUIET_PER_SECOND) if quiet else RateLimit(BURST, PER_SECOND)


class StepThinning:
    def __init__(self, mode: str, spacing: float = STEP_SPACING_SECONDS, quiet: bool = False) -> None:
        self._mode, self._spacing = mode, spacing
        self._first_left = 0 if quiet else FIRST_STEPS
        self._next_ordinary = math.inf if quiet else 0.0
        self._slow, self._bad = span_limit(quiet), span_limit(quiet)

    def wants_from_its_start(self) -> bool:
        return self._mode == "all" or (self._mode == "auto" and self._first_left > 0)

    def wants(self, step: Step) -> bool:
        if self._mode != "auto":
            return self._mode == "all"
        if self._first_left or step.end >= self._next_ordinary:
            self._first_left, self._next_ordinary = max(0, self._first_left - 1), step.end + self._spacing
            return True
        if step.profile:
            return True
        if step.nonfinite or step.error:
            return self._bad.take(step.end)
        return (step.slow or step.spike or step.stalled > 0) and self._slow.take(step.end)
