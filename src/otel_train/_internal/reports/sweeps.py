"""Several runs together: which match a filter, which won, and what differs between them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.overview import Overview
from otel_train._internal.reports import choices, filters
from otel_train._internal.reports.text import tell
from otel_train._internal.reports.trials import Trial
from otel_train._internal.schema import parsing
from otel_train._internal.schema.curve_names import LOSS, Mode
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import WITHHELD

_LABEL_PARTS, _LABEL_WIDTH = 3, 32
_FIGURES: dict[str, Mode] = {
    **dict.fromkeys(["elapsed_seconds", "device_seconds", "cost", "projected_seconds", "projected_cost"], "min"),
    **dict.fromkeys(["mfu", "steps_per_second", "samples_per_second", "tokens_per_second"], "max"),
}


class Score(NamedTuple):
    best: float | None = None
    best_step: int | None = None
    last: float | None = None


class Sweep:
    def __init__(self, trials: Sequence[Trial], metric: str | None, mode: Mode | None) -> None:
        self.trials, self.is_ranked = list(trials), False
        names = list(dict.fromkeys(name for trial in trials for name in trial.scalars))
        if metric:
            self.metric = choices.named(metric, [*names, *(each for each in _FIGURES if each not in names)], "metric")
        else:
            shared = (name for name in names if sum(name in trial.scalars for trial in trials) * 2 > len(trials))
            self.metric = choices.validation_metric(shared) or LOSS
        self.is_curve = self.metric in names or self.metric not in _FIGURES
        self.mode = choices.mode_of(self.metric, mode or (None if self.is_curve else _FIGURES[self.metric]))
        self.is_smoothed = any(choices.is_noisy(self.metric, trial.scalars.get(self.metric)) for trial in trials)
        self.scores = {trial: self._score(trial) for trial in trials}
        self.settings = {trial: dict(trial.settings) for trial in trials}
        self.notes = _tell_withheld_apart(self.settings)
        self.differing = _differing(list(self.settings.values()))

    @property
    def score_name(self) -> str:
        return "smoothed " * self.is_smoothed + self.metric

    def _score(self, trial: Trial) -> Score:
        if not self.is_curve:
            return Score(figure := getattr(trial.figures, self.metric), None, figure)
        if (found := trial.scalars.get(self.metric)) is None:
            return Score()
        if not self.is_smoothed:
            return Score(*found.best(self.mode), found.last)
        if (even := trial.smoothed(self.metric)) is None:
            return Score()
        return Score(*(even.min if self.mode == "min" else even.max), None if found.last is None else even.last)

    def rank(self, by_last: bool) -> None:
        """Those that have diverged come after the sound ones, and those that lack the metric last."""
        if "cost" in self.metric and not self.is_curve and len({t.figures.currency for t in self.trials} - {None}) > 1:
            raise RecordError("the runs' costs are in different currencies, and can't be ranked")
        sign, self.is_ranked = 1 if self.mode == "min" else -1, True

        def place(trial: Trial) -> tuple[bool, bool, float]:
            value = self.scores[trial].last if by_last else self.scores[trial].best
            return value is None, trial.has_diverged, math.inf if value is None else value * sign

        self.trials.sort(key=place)

    def usual_target(self) -> float | None:
        """What at least half of the sound runs have reached, and of two both."""
        bests = [each.best for trial, each in self.scores.items() if each.best is not None and not trial.has_diverged]
        return sorted(bests, reverse=self.mode == "max")[len(bests) // 2] if bests and self.is_curve else None

    def labels(self, project: Callable[[Trial], str] = lambda _: "") -> dict[Trial, str]:
        """Each run's name. Where several of a project have one name, it is followed by what tells them apart."""
        by_name: defaultdict[tuple[str, str], list[Trial]] = defaultdict(list)
        for trial in self.trials:
            by_name[trial.figures.name, project(trial)].append(trial)
        found: dict[Trial, str] = {}
        for (name, _), alike in by_name.items():
            parts = _telling_apart(alike, [self._in_words(each) for each in self.differing])
            found |= {trial: " ".join(filter(None, (name, *parts[trial]))) for trial in alike}
        return found

    def _in_words(self, name: str) -> Callable[[Trial], str]:
        def words(trial: Trial) -> str:
            value = filters.setting_in_words(self.settings[trial].get(name))
            return value and f"{name}={printable(value, _LABEL_WIDTH)}"

        return words

    def as_data(self, trial: Trial) -> dict[str, Any]:
        figures = {field.name: getattr(trial.figures, field.name) for field in dataclasses.fields(Overview)}
        return figures | {
            "metric": self.metric,
            **self.scores[trial]._asdict(),
            "smoothed": self.is_smoothed,
            "verdict": trial.verdict and trial.verdict.kind,
            "attempt": trial.attempt,
            "attempts": trial.attempts,
            "scalars": {name: vars(each) for name, each in trial.scalars.items()},
            "hyperparameters": {name: self.settings[trial].get(name) for name in self.differing},
        }


def matching(
    trials: Sequence[Trial], conditions: Sequence[parsing.Condition], note: Callable[[str], None] = tell
) -> list[Trial]:
    return [trials[at] for at in filters.matching([trial.settings for trial in trials], conditions, note)]


def _telling_apart(trials: list[Trial], settings: list[Callable[[Trial], str]]) -> dict[Trial, tuple[str, ...]]:
    """Goes by the hyperparameters, and then by the machines and the time."""
    others: list[Callable[[Trial], str]] = [
        lambda trial: "" if trial.attempt is None else f"attempt {trial.attempt}",
        lambda trial: f"on {trial.figures.devices:,} x {trial.figures.device or 'unknown'}",
        lambda trial: f"by {trial.owner}",
        lambda trial: f"from {trial.figures.started[5:19].replace('T', ' ')}",
        lambda trial: trial.figures.id,
    ]
    parts: dict[Trial, tuple[str, ...]] = dict.fromkeys(trials, ())
    for describe in *settings, *others:
        distinct = len(set(parts.values()))
        if distinct == len(trials):
            break
        if describe in others or len(parts[trials[0]]) < _LABEL_PARTS:
            longer = {trial: (*each, describe(trial)) for trial, each in parts.items()}
            parts = longer if len(set(longer.values())) > distinct else parts
    return parts


def _tell_withheld_apart(settings: dict[Trial, dict[str, Any]]) -> list[str]:
    """Numbers the withheld values that differ, so that they get a column. Gives what to say of them."""
    differing, unknown = [], []
    hiding: defaultdict[str, list[Trial]] = defaultdict(list)
    for trial, own in settings.items():
        shown_so = [name for name, value in own.items() if value == WITHHELD] if WITHHELD in own.values() else ()
        for name in dict.fromkeys([*shown_so, *trial.fingerprints]):
            hiding[name].append(trial)
    for name, hidden in hiding.items():
        prints = [trial.fingerprints.get(name, "") for trial in hidden]
        if len({settings[trial].get(name) for trial in hidden}) == len(hidden):  # what is shown tells them apart
            continue
        if "" in prints or len({each.partition(":")[0] for each in prints}) > 1:
            unknown += [name] * all(settings[trial].get(name) == WITHHELD for trial in hidden)
        elif len(numbers := {each: at for at, each in enumerate(dict.fromkeys(prints), 1)}) > 1:
            differing.append(name)
            for trial, each in zip(hidden, prints, strict=True):
                settings[trial][name] = f"{settings[trial].get(name)} #{numbers[each]}"
    said = {
        "the runs differ in {}, which is withheld": differing,
        "the runs may differ in {}, which is withheld": unknown,
    }
    return [f"{text.format(', '.join(names))}; {filters.how_to_allow(names)}" for text, names in said.items() if names]


def _differing(runs: list[dict[str, Any]]) -> list[str]:
    """Those that the user is likeliest to have set come first. The optimizer's copy of an option is left out."""
    names = dict.fromkeys(itertools.chain.from_iterable(runs))
    columns = {name: [each.get(name) for each in runs] for name in names}
    varied = {name: tuple(column) for name, column in columns.items() if column.count(column[0]) < len(column)}
    own = {column for name, column in varied.items() if not name.startswith("optimizer.")}
    kept = [name for name, column in varied.items() if not (name.startswith("optimizer.") and column in own)]

    def order(name: str) -> tuple[bool, ...]:
        is_path = any(type(value) is str and "/" in value for value in varied[name][:20])
        return is_path, None in varied[name], name.startswith(("git.", "version.")), name.startswith("optimizer.")

    return sorted(kept, key=order)
