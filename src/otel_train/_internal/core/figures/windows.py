"""Sums the steps in windows, so that the report can compare the ranks over any part of a run.

The edges depend on the step count alone, and so are the same on every rank with no word between them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from otel_train._internal.core.intervals import Step
from otel_train._internal.schema import phases

_PER_DOUBLING = 64  # windows, each time that the step count doubles
_FEWEST_STEPS = 2


class Delays(NamedTuple):
    """Shares of the latest wall time that the training thread lost. None where that can't be read."""

    cpu_wait: float | None = None  # it was ready to run, and had no CPU
    garbage_collection: float | None = None


@dataclass(slots=True)
class Window:
    until: int = 0  # the run's step count at its end
    steps: int = 0
    seconds: float = 0.0  # without stalls
    work: dict[str, float] = field(default_factory=dict.fromkeys(phases.IN_STEP, 0.0).copy)  # without peer waits
    peer_wait: float | None = None
    cpu_wait: float | None = None
    garbage_collection: float | None = None

    def plus(self, other: Window, times: int = 1) -> Window:
        def summed(mine: float | None, theirs: float | None) -> float | None:
            return mine if theirs is None else (mine or 0.0) + times * theirs

        return Window(
            max(self.until, other.until),
            self.steps + times * other.steps,
            self.seconds + times * other.seconds,
            {phase: each + times * other.work[phase] for phase, each in self.work.items()},
            summed(self.peer_wait, other.peer_wait),
            summed(self.cpu_wait, other.cpu_wait),
            summed(self.garbage_collection, other.garbage_collection),
        )


class Windows:
    def __init__(self) -> None:
        self.finished: list[Window] = []
        self._open, self._edge, self._steps = Window(), _FEWEST_STEPS, 0
        self._delays, self._delays_counted = Delays(), 0.0
        self._closed = Window()

    def total(self) -> Window:
        self._count_delays()
        return self._closed.plus(self._open)

    def add(self, step: Step, seconds: float) -> None:
        window = self._open
        window.steps += step.count
        window.seconds += seconds
        work = window.work
        for phase, each in step.seconds.items():
            work[phase] += each
        if step.peer_waits is not None:
            window.peer_wait = (window.peer_wait or 0.0) + min(seconds, sum(step.peer_waits.values()))
            for phase in step.peer_waits.keys() & work.keys():
                work[phase] -= min(step.peer_waits[phase], step.seconds[phase])
        if self._steps + window.steps >= self._edge:
            self.close()

    def set_delays(self, delays: Delays) -> None:
        """They apply to the steps that are added from now on."""
        self._count_delays()
        self._delays = delays

    def close(self) -> None:
        if (window := self._open).steps:
            self._count_delays()
            window.until = self._steps = self._steps + window.steps
            self.finished.append(window)
            self._closed = self._closed.plus(window)
            size = max(_FEWEST_STEPS, 2 ** (self._steps.bit_length() - 1) // _PER_DOUBLING)
            self._open, self._edge, self._delays_counted = Window(), (self._steps // size + 1) * size, 0.0

    def _count_delays(self) -> None:
        window = self._open
        seconds, self._delays_counted = window.seconds - self._delays_counted, window.seconds
        for name, part in self._delays._asdict().items():
            if part is not None:
                setattr(window, name, (getattr(window, name) or 0.0) + part * seconds)
