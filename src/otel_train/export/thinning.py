"""Which intervals get a span. Counters count everything; spans cost too much to."""

from __future__ import annotations

from otel_train.core.records import Step

FIRST_STEPS = 100
STEP_SPACING_SECONDS = 10.0
BURST = 500
PER_SECOND = 5.0


class Allowance:
    """Lets a burst through, and then a steady trickle."""

    def __init__(self) -> None:
        self._left = float(BURST)
        self._at: float | None = None

    def take(self, now: float) -> bool:
        if self._at is None or now > self._at:
            self._left = min(BURST, self._left + (now - (self._at or now)) * PER_SECOND)
            self._at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class StepThinning:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._seen = 0
        self._next_ordinary = 0.0
        self._slow, self._bad = Allowance(), Allowance()

    def wants_from_its_start(self) -> bool:
        return self._mode == "all" or (self._mode == "auto" and self._seen < FIRST_STEPS)

    def wants(self, step: Step) -> bool:
        self._seen += 1
        if self._mode != "auto":
            return self._mode == "all"
        if self._seen <= FIRST_STEPS or step.end >= self._next_ordinary:
            self._next_ordinary = step.end + STEP_SPACING_SECONDS
            return True
        if step.nonfinite or step.error:
            return self._bad.take(step.end)
        return step.slow and self._slow.take(step.end)
