"""Sums the steps in windows, so that the report can compare the ranks over any part of a run.

The edges depend on the step count alone, and so are the same on every rank with no word between them.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_train._internal.core.figures.gpu_speed import RECENT_STEPS, GpuSpeed, StepTimes
from otel_train._internal.core.intervals import Block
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
    # On a GPU only some steps' phases are timed, and the others' are estimated from those.
    timed_steps: int = 0
    jitter: float | None = None  # of the latest timed steps
    fixed_work: tuple[StepTimes, ...] = ()

    def plus(self, other: Window, times: int = 1) -> Window:
        summed = dataclasses.replace(self, work=self.work.copy())
        summed.add(other, times)
        return summed

    def add(self, other: Window, times: int = 1) -> None:
        self.steps += times * other.steps
        self.seconds += times * other.seconds
        self.timed_steps += times * other.timed_steps
        for phase, each in other.work.items():
            self.work[phase] += times * each
        if other.peer_wait is not None:
            self.peer_wait = (self.peer_wait or 0.0) + times * other.peer_wait
        self.add_delays(times, other.cpu_wait, other.garbage_collection)

    def add_delays(self, times: float, cpu_wait: float | None, garbage_collection: float | None) -> None:
        if cpu_wait is not None:
            self.cpu_wait = (self.cpu_wait or 0.0) + times * cpu_wait
        if garbage_collection is not None:
            self.garbage_collection = (self.garbage_collection or 0.0) + times * garbage_collection


class Windows:
    def __init__(self) -> None:
        self.finished: list[Window] = []  # that the sinks have yet to get
        self.unjudged: list[Window] = []  # that the check for a slowdown has yet to get
        self._open, self._edge, self._steps = Window(), _FEWEST_STEPS, 0
        self._delays, self._delays_counted = Delays(), 0.0
        self._closed = Window()
        self.gpu_speed = GpuSpeed()
        self.jitter: float | None = None
        self.wait_free: tuple[str, ...] | None = (
            None  # on a GPU, the phases in which no timed step has had a collective
        )

    def total(self) -> Window:
        self._count_delays()
        return self._closed.plus(self._open)

    def add_steady(self, block: Block, steps: int) -> None:
        """The block's first so many. They are cut at the windows' edges."""
        start, waited = 0, block.peer_waits
        while start < steps:
            end = min(steps, start + self._edge - self._steps - self._open.steps)
            by_phase = {phase: sum(column[start:end]) for phase, column in block.seconds.items()}
            waits = None if waited is None else {phase: sum(column[start:end]) for phase, column in waited.items()}
            self.add(end - start, sum(block.durations[start:end]), by_phase, waits)
            start = end

    def add(self, steps: int, seconds: float, by_phase: dict[str, float], waits: dict[str, float] | None) -> None:
        window = self._open
        window.steps += steps
        window.seconds += seconds
        work = window.work
        for phase, each in by_phase.items():
            work[phase] += each
        if waits is not None:
            window.peer_wait = (window.peer_wait or 0.0) + min(seconds, sum(waits.values()))
            for phase in waits.keys() & by_phase.keys():
                work[phase] -= min(waits[phase], by_phase[phase])
        if self._steps + window.steps >= self._edge:
            self.close()

    def add_sample(self, fixed_work: StepTimes, jitter: float | None) -> None:
        """Of the step that is added next, whose phases the GPU has timed."""
        window = self._open
        window.timed_steps += 1
        window.fixed_work = (*window.fixed_work[1 - RECENT_STEPS :], fixed_work)
        window.jitter = self.jitter = jitter
        self.gpu_speed.add(fixed_work)

    def set_delays(self, delays: Delays) -> None:
        """They apply to the steps that are added from now on."""
        self._count_delays()
        self._delays = delays

    def close(self) -> None:
        if (window := self._open).steps:
            self._count_delays()
            window.until = self._steps = self._steps + window.steps
            self.finished.append(window)
            self.unjudged.append(window)
            self._closed.add(window)
            size = max(_FEWEST_STEPS, (1 << self._steps.bit_length() - 1) // _PER_DOUBLING)
            self._open, self._edge, self._delays_counted = Window(), (self._steps // size + 1) * size, 0.0

    def _count_delays(self) -> None:
        window = self._open
        window.add_delays(window.seconds - self._delays_counted, *self._delays)
        self._delays_counted = window.seconds
