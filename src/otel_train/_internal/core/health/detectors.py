"""The detectors of a run. One that raises is switched off alone, and the run's figures say so."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from otel_train._internal.schema import sources
from otel_train._internal.util.diagnostics import fault

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Detector:
    def __init__(self, name: str) -> None:
        self.name = name
        self.failure: str | None = None
        self.take_back: Callable[[], None] = lambda: None  # what it has claimed, and can no longer keep true

    def run(
        self, work: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        try:
            return None if self.failure else work(*args, **kwargs)
        except Exception as error:
            self.failure = f"it was switched off after an internal error ({type(error).__name__})"
            self.take_back()
            fault(f"the {sources.named(self.name)}", error)
            return None


class Detectors:
    def __init__(self) -> None:
        self.nonfinite, self.spikes = Detector(sources.NONFINITE_CHECK), Detector(sources.SPIKE_CHECK)
        self.divergence, self.stalls = Detector(sources.DIVERGENCE_CHECK), Detector(sources.STALL_CHECK)
        self.memory, self.forecast = Detector(sources.MEMORY_CHECK), Detector(sources.FORECAST)
        self.mistakes = Detector(sources.MISTAKE_CHECK)
        self.speed, self.sampler = Detector(sources.SPEED_CHECK), Detector(sources.LINE_SAMPLER)

    def failures(self) -> dict[str, str]:
        return {each.name: each.failure for each in vars(self).values() if each.failure}
