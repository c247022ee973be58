"""Finds a job's checkpoint with the best score, and the one nearest to its best score where that had no save."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_train._internal.core.saves.files import SavedFiles
from otel_train._internal.core.saves.worth import is_good, weights_among
from otel_train._internal.diagnosis.checkpoints import MAX_TRIED, later_than, maybe_overwritten
from otel_train._internal.records.curves import Curve, curve_of
from otel_train._internal.records.job.attempts import Attempt
from otel_train._internal.schema.curve_names import Mode, better
from otel_train._internal.schema.record_format import Checkpoint

_NOT_WEIGHTS = r"(?i)optim|sched|scaler|rng|random|args|config|metric|history"


@dataclass(frozen=True)
class BestCheckpoint:
    """The fields are keys of `--json`, so they can't be renamed."""

    path: str
    step: int
    metric: str
    value: float


@dataclass(frozen=True)
class NearestCheckpoint:
    """The fields are keys of `--json`, so they can't be renamed."""

    path: str
    step: int


class Choice(NamedTuple):
    best: BestCheckpoint | None = None
    of: Attempt | None = None  # that saved it
    nearest: NearestCheckpoint | None = None  # to the best value, where it is nearer than `best` and was not evaluated
    judged: list[int] | None = None  # the steps that have both a save and a value. None where the curve is thinned
    saves: int = 0  # the steps that have a save


def choose(attempts: Sequence[Attempt], metric: str, mode: Mode, kept: Curve, best_step: int | None) -> Choice:
    """`kept` is the job's curve. A save from steps that were thrown away may still be the best."""
    every = [_Saves(each, attempts[at + 1 :]) for at, each in enumerate(attempts)]
    found = [(best, each.attempt) for each in every if (best := each.best(metric, mode))]
    best, attempt = min(found, key=lambda pair: pair[0].value * (1 if mode == "min" else -1), default=(None, None))
    steps = {each.saves[at].step_number for each in every for at in each.kept}
    judged = steps.intersection(map(int, kept.steps.tolist())) if kept.is_whole else None
    nearest = None
    if judged is not None and best_step is not None:
        within = abs(best.step - best_step) if best else math.inf
        near = [(abs(each.saves[at].step_number - best_step), each, at) for each in every for at in each.kept]
        near = [each for each in sorted(near, key=lambda each: each[0])[:MAX_TRIED] if each[0] < within]
        unjudged = ((each, at) for _, each, at in near if each.saves[at].step_number not in judged)
        there = ((each.place_of(at), each.saves[at].step_number) for each, at in unjudged)
        nearest = next((NearestCheckpoint(path, step) for path, step in there if path), None)
    return Choice(best, attempt, nearest, None if judged is None else sorted(judged), len(steps))


class _Saves:
    """Of one attempt. A later attempt may have written over them."""

    def __init__(self, attempt: Attempt, later: Sequence[Attempt]) -> None:
        self.attempt, self._run = attempt, attempt.run
        self.saves, self._afterwards = attempt.run.saves(), [save for each in later for save in each.run.saves()]
        self._files, self._doubtful = SavedFiles(self._run.working_folder), maybe_overwritten(self._run, self.saves)
        self._last_use = {save.path: at for at, save in enumerate(self.saves)}
        poisoned, accepted = (
            {each.step_number for each in self.saves if each.finite is False},
            weights_among(self.saves),
        )
        good = [
            (bool(re.search(_NOT_WEIGHTS, os.path.basename(save.path or ""))), at)
            for at, save in enumerate(self.saves)
            if save.step_number not in poisoned and is_good(save) and save.holds_weights is accepted
        ]
        self._good = [at for _, at in sorted(good)]  # those that are likeliest to hold the weights come first
        self.kept = [at for at in self._good if self.saves[at].step_number <= attempt.kept_until]

    def place_of(self, at: int) -> str | None:
        return self._place_of(self.saves[at], later_than(self.saves, at))

    def best(self, metric: str, mode: Mode) -> BestCheckpoint | None:
        """Among the saves that are still there, and were made at a step at which the metric was logged."""
        if noted := next(self._noted_as_best(metric, mode), None):
            return noted
        if not self.saves or (curve := curve_of(self._run, metric)) is None:
            return None
        curve, sign, saves = curve.one_for_each_step(), 1 if mode == "min" else -1, self.saves
        values = dict(zip(curve.steps.tolist(), (curve.values * sign).tolist(), strict=True))
        finite = {step: value for step, value in values.items() if math.isfinite(value)}
        ranked = sorted(
            (at for at in self._good if saves[at].step_number in finite), key=lambda at: finite[saves[at].step_number]
        )
        # A run may have made thousands, and have deleted or overwritten all but a few.
        likely = (at for n, at in enumerate(ranked) if n < MAX_TRIED or self._may_be_there(at))
        if (found := next(((saves[at], path) for at in likely if (path := self.place_of(at))), None)) is None:
            return None
        step, path = found[0].step_number, found[1]
        # The thinning may have dropped the value of a better one.
        if not curve.is_whole and finite[step] > min(finite.values()):
            unknown = (at for at, each in enumerate(saves) if each.step_number not in values)
            if any(map(self._may_be_there, unknown)):
                return None
        return BestCheckpoint(path, step, metric, finite[step] * sign)

    def _noted_as_best(self, metric: str, mode: Mode) -> Iterator[BestCheckpoint]:
        """A rank notes its best save, since a long run's record leaves out most saves and most values."""
        for reading in (rank.reading for rank in self._run.ranks if rank.reading and better(metric) == mode):
            if (best := reading.best_saves.get(metric)) is None:
                continue
            for save in sorted(best.files, key=lambda each: not each.holds_weights):
                if path := self._place_of(save, [each for each in self.saves if each.step_number > save.step_number]):
                    yield BestCheckpoint(path, save.step_number, metric, best.value)

    def _place_of(self, save: Checkpoint, later: list[Checkpoint]) -> str | None:
        is_known = save.stamp is not None or save.path not in self._doubtful
        return self._files.place_of(save, later + self._afterwards) if is_known else None

    def _may_be_there(self, at: int) -> bool:
        path = self.saves[at].path
        return self._last_use[path] == at and os.path.exists(self._files.absolute(path) or "")
