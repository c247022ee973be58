"""How long a rank may go without a step, by what it is doing."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.core.facts import Pass
from otel_train._internal.core.intervals import Checkpoint, Evaluation, Pause
from otel_train._internal.core.steps.tally import Tally
from otel_train._internal.schema import thresholds

_PAUSES = Evaluation.phase, Checkpoint.phase
_MAX_LOADERS = 32  # in one evaluation


class Position(NamedTuple):
    """Where the training thread is, going by its facts."""

    phase: str
    step_number: int
    first_step: bool
    between_steps: bool
    fit_is_over: bool
    data: Pass | None = None  # the latest that it has fetched from


class Allowances:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._longest_pause = dict.fromkeys(_PAUSES, 0.0)
        self._longest_stalls = [0.0, 0.0]

    def paused(self, pause: Pause) -> None:
        self._longest_pause[pause.phase] = max(self._longest_pause[pause.phase], pause.end - pause.start)

    def stalled(self, seconds: float) -> None:
        self._longest_stalls = sorted([*self._longest_stalls, seconds])[1:]

    @property
    def for_a_step(self) -> float:
        # A stall that has come twice is normal for this script, such as a slow start of each epoch.
        recurring = min(thresholds.STALL_RECURRING_FACTOR * self._longest_stalls[0], thresholds.STALL_LONG_SECONDS)
        by_steps = thresholds.STALL_STEP_FACTOR * self._tally.typical_duration
        return self._tally.settings.stall_timeout or max(thresholds.STALL_MIN_SECONDS, by_steps, recurring)

    @property
    def for_work(self) -> float:
        """For a thread that computes, or waits for a child process."""
        return self._tally.settings.stall_timeout or self._long

    def at(self, position: Position, moving: bool = False) -> float | None:
        """None where the limit is that of an ordinary step. `moving` is for all the batches of one evaluation."""
        settings = self._tally.settings
        if position.phase in _PAUSES:
            given = settings.evaluation_timeout if position.phase == Evaluation.phase else settings.checkpoint_timeout
            usual = self._long * (thresholds.STALL_PAUSE_FACTOR if moving else 1)
            return given or max(usual, thresholds.STALL_PAUSE_FACTOR * self._longest_pause[position.phase])
        return (settings.first_step_timeout or self._long) if position.first_step else None

    def for_compiling(self, position: Position, is_busy: bool) -> float | None:
        allowed = self.at(position._replace(first_step=True))
        is_extended = is_busy and not self._tally.settings.first_step_timeout
        return max(allowed or 0.0, thresholds.STALL_COMPILING_SECONDS) if is_extended else allowed

    def before_a_page(self, threshold: float) -> float:
        """For a rank that does nothing. A user who has set the timeout has said what is too long."""
        least = 0.0 if self._tally.settings.stall_timeout else thresholds.IDLE_PAGE_SECONDS
        return max(least, threshold + thresholds.STALL_GRACE_SECONDS)

    @property
    def _long(self) -> float:
        return max(thresholds.STALL_LONG_SECONDS, self.for_a_step)


class PauseClock:
    """How long the present evaluation or save has lasted."""

    def __init__(self, start: float) -> None:
        self._passes: dict[int, float] = {}  # by loader: when the first pass over it began
        self._phase: str | None = None
        self.restart(start)

    def restart(self, now: float) -> None:
        self._began = self._looked_at = now
        self._bounded = 0.0
        self._passes.clear()

    def look(self, now: float, position: Position) -> tuple[float, float]:
        """In all, and without the first pass over each loader that has a length, since that is sure to end."""
        goes_on, self._phase = position.phase == self._phase and self._phase in _PAUSES, position.phase
        if not goes_on:
            self.restart(now)
        elif (data := position.data) and data.end is None and data.fetches <= (data.length or -1):
            if self._passes.get(data.loader) == data.start:
                self._bounded += now - self._looked_at
            elif len(self._passes) < _MAX_LOADERS:
                self._passes.setdefault(data.loader, data.start)
        self._looked_at = now
        return now - self._began, now - self._began - self._bounded
