"""Several runs together: which match a filter, which won, and what differs between them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_train._internal.records.curves import Scalar, Values
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.overview import Overview, overview
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports import choices, filters
from otel_train._internal.schema import parsing
from otel_train._internal.schema.curve_names import LOSS, Mode
from otel_train._internal.util.redaction import WITHHELD

_FIGURES: dict[str, Mode] = {
    **dict.fromkeys(["elapsed_seconds", "device_seconds", "cost", "projected_seconds", "projected_cost"], "min"),
    **dict.fromkeys(["mfu", "steps_per_second", "samples_per_second", "tokens_per_second"], "max"),
}


class Score(NamedTuple):
    best: float | None = None
    best_step: int | None = None
    last: float | None = None


class Reached(NamedTuple):
    step: int
    seconds: float
    cost: float | None


class Trial:
    def __init__(self, run: RecordedRun) -> None:
        self.run, self.figures, self.values = run, overview(run), Values(run)
        self.scalars: dict[str, Scalar] = {}
        self.score = Score()
        self.settings, self.fingerprints = dict(run.lead.hyperparameters), run.lead.fingerprints
        if (code := run.lead.code) is not None:
            self.settings |= {"git.commit": code.commit, "git.dirty": code.dirty} if code.commit else {}
            self.settings |= {f"version.{name}": version for name, version in code.versions.items()}


class Sweep:
    def __init__(self, trials: list[Trial], metric: str | None, mode: Mode | None, read_old_records: bool) -> None:
        self.trials, self.is_ranked = trials, False
        for trial in trials:
            trial.scalars = trial.values.scalars(latest_only=not read_old_records)
        names = list(dict.fromkeys(name for trial in trials for name in trial.scalars))
        if metric:
            self.metric = choices.named(metric, [*names, *(each for each in _FIGURES if each not in names)], "metric")
        else:
            shared = (name for name in names if sum(name in trial.scalars for trial in trials) * 2 > len(trials))
            self.metric = choices.validation_metric(shared) or LOSS
        self.is_curve = self.metric in names or self.metric not in _FIGURES
        self.mode = choices.mode_of(self.metric, mode or (None if self.is_curve else _FIGURES[self.metric]))
        for trial in trials:
            trial.score = self._score(trial)
        self.notes = _tell_withheld_apart(trials)
        self.differing = _differing(trials)

    def _score(self, trial: Trial) -> Score:
        if not self.is_curve:
            return Score(figure := getattr(trial.figures, self.metric), None, figure)
        return Score(*found.best(self.mode), found.last) if (found := trial.scalars.get(self.metric)) else Score()

    def rank(self, by_last: bool) -> None:
        """Those that lack the metric come last."""
        if "cost" in self.metric and not self.is_curve and len({t.figures.currency for t in self.trials} - {None}) > 1:
            raise RecordError("the runs' costs are in different currencies, and can't be ranked")
        sign, self.is_ranked = 1 if self.mode == "min" else -1, True
        values = {trial: trial.score.last if by_last else trial.score.best for trial in self.trials}
        self.trials.sort(key=lambda trial: math.inf if (value := values[trial]) is None else value * sign)

    def usual_target(self) -> float | None:
        """What at least half of the runs have reached, and of two both."""
        bests = [trial.score.best for trial in self.trials if trial.score.best is not None]
        return sorted(bests, reverse=self.mode == "max")[len(bests) // 2] if bests and self.is_curve else None

    def reached(self, trial: Trial, target: float | None) -> Reached | None:
        """The first value that is as good. Absent for a resumed run, whose time is only a part of what it took."""
        if target is None or trial.run.lead.start_step or (curve := trial.values.curves().get(self.metric)) is None:
            return None
        if not (
            places := np.flatnonzero(curve.values <= target if self.mode == "min" else curve.values >= target)
        ).size:
            return None
        seconds, price = float(curve.seconds[places[0]]), trial.figures.price_per_hour
        return Reached(int(curve.steps[places[0]]), seconds, None if price is None else price * seconds / 3600)

    def as_data(self, trial: Trial) -> dict[str, Any]:
        figures = {field.name: getattr(trial.figures, field.name) for field in dataclasses.fields(Overview)}
        return figures | {
            "metric": self.metric,
            **trial.score._asdict(),
            "scalars": {name: vars(each) for name, each in trial.scalars.items()},
            "hyperparameters": {name: trial.settings.get(name) for name in self.differing},
        }


def matching(trials: list[Trial], conditions: Sequence[parsing.Condition]) -> list[Trial]:
    return [trials[at] for at in filters.matching([trial.settings for trial in trials], conditions)]


def _tell_withheld_apart(trials: list[Trial]) -> list[str]:
    """Numbers the withheld values that differ, so that they get a column. Gives what to say of them."""
    differing, unknown = [], []
    for name in dict.fromkeys(name for trial in trials for name in trial.settings):
        hidden = [trial for trial in trials if trial.settings.get(name) == WITHHELD or name in trial.fingerprints]
        prints = [trial.fingerprints.get(name, "") for trial in hidden]
        if len({trial.settings.get(name) for trial in hidden}) == len(hidden):  # what is shown tells them apart
            continue
        if "" in prints or len({each.partition(":")[0] for each in prints}) > 1:
            unknown += [name] * all(trial.settings.get(name) == WITHHELD for trial in hidden)
        elif len(numbers := {each: at for at, each in enumerate(dict.fromkeys(prints), 1)}) > 1:
            differing.append(name)
            for trial, each in zip(hidden, prints, strict=True):
                trial.settings[name] = f"{trial.settings.get(name)} #{numbers[each]}"
    said = {
        "the runs differ in {}, which is withheld": differing,
        "the runs may differ in {}, which is withheld": unknown,
    }
    return [f"{text.format(', '.join(names))}; {filters.how_to_allow(names)}" for text, names in said.items() if names]


def _differing(trials: list[Trial]) -> list[str]:
    """Those that the user is likeliest to have set come first. The optimizer's copy of an option is left out."""
    names = dict.fromkeys(name for trial in trials for name in trial.settings)
    columns = {name: [trial.settings.get(name) for trial in trials] for name in names}
    varied = {name: tuple(column) for name, column in columns.items() if column.count(column[0]) < len(column)}
    own = {column for name, column in varied.items() if not name.startswith("optimizer.")}
    kept = [name for name, column in varied.items() if not (name.startswith("optimizer.") and column in own)]

    def order(name: str) -> tuple[bool, ...]:
        is_path = any(type(value) is str and "/" in value for value in varied[name][:20])
        return is_path, None in varied[name], name.startswith(("git.", "version.")), name.startswith("optimizer.")

    return sorted(kept, key=order)
