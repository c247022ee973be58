"""Which checkpoints have good weights, for a live run and for its record alike; and which has the best score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.schema import curve_names

_MAX_SCORES, _MAX_FILES = 4, 4


class Save(Protocol):
    step_number: int
    error: str | None
    finite: bool | None
    holds_weights: bool | None
    in_a_rise: bool


_Load = TypeVar("_Load", bound=Save)


def is_good(save: Save, bad_step: int | None = None, after_an_update: bool = True) -> bool:
    """`bad_step`: the first at which a value was not finite.

    With `after_an_update`, that value is a loss from the weights that an optimizer left in the step before. A bad
    gradient there may be its cause, so a save of that step is good only if its weights were seen to be finite.
    """
    if save.error or save.finite is False:
        return False
    return bad_step is None or save.step_number < bad_step - (after_an_update and not save.finite)


def is_before_a_rise(save: Save, onset: int | None) -> bool:
    """`onset`: the first step with a high loss. That loss came from the weights of the step before."""
    return not save.in_a_rise and (onset is None or save.step_number < onset - 1)


def weights_among(saves: Sequence[Save]) -> bool | None:
    """The `holds_weights` of those that count. Scripts also save predictions, statistics and an optimizer alone."""
    return any(each.holds_weights for each in saves) or None


def to_resume_from(saves: Sequence[Save], nan_at: int | None, rose_at: int | None, after_an_update: bool) -> list[int]:
    """The places of the saves that the report and the alerts may advise. One bad part spoils its whole step."""
    poisoned, accepted = {each.step_number for each in saves if each.finite is False}, weights_among(saves)
    return [
        at
        for at, save in enumerate(saves)
        if is_good(save, nan_at, after_an_update) and is_before_a_rise(save, rose_at)
        if save.step_number not in poisoned and save.holds_weights is accepted
    ]


def started_from(loads: Sequence[_Load], start_step: int) -> _Load | None:
    """The last file that was loaded before the first step. One with weights comes before any that may be data."""
    early = (each for each in reversed(loads) if each.step_number <= start_step and not each.error)
    return max(early, key=lambda each: (False, None, True).index(each.holds_weights), default=None)


class BestSave(NamedTuple):
    value: float
    files: list[Checkpoint]


class BestSaves:
    """A record keeps these, however many others it leaves out. A script may save before or after it logs a score."""

    def __init__(self) -> None:
        self._settled: dict[str, BestSave] = {}
        self._steps = -1
        self._values: dict[str, float] = {}
        self._files: list[Checkpoint] = []

    def add_value(self, name: str, steps: int, value: float, mean_of_batches: float | None) -> None:
        self._move_to(steps)
        if mean_of_batches is not None:
            self._values[name] = mean_of_batches
        else:  # two evaluations that differ were of other weights or other data
            self._values[name] = value if self._values.get(name, value) == value else math.nan

    def add_save(self, steps: int, save: Checkpoint) -> None:
        self._move_to(steps)
        if is_good(save) and save.holds_weights is not False and len(self._files) < _MAX_FILES:
            self._files.append(save)

    def by_score(self) -> dict[str, BestSave]:
        found = dict(self._settled)
        for name, value in self._values.items() if self._files else ():
            sign = 1 if curve_names.better(name) == "min" else -1
            if math.isfinite(value) and (name not in found or value * sign < found[name].value * sign):
                found[name] = BestSave(value, self._files.copy())
        names = sorted(found, key=lambda each: curve_names.validation_order(each) or ())
        return {name: found[name] for name in names[:_MAX_SCORES]}

    def _move_to(self, steps: int) -> None:
        if steps != self._steps:
            if self._files and self._values:
                self._settled = self.by_score()
            self._steps, self._values, self._files = steps, {}, []
