"""The rows of the list of runs, filtered as the reader has asked, with those in trouble first."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlencode

from otel_train._internal.diagnosis.verdicts import tone
from otel_train._internal.page.plots import DRAWN_RUNS
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.runs import numbers_in_words
from otel_train._internal.reports import tables
from otel_train._internal.reports.choices import NeedsMode
from otel_train._internal.reports.contents import money
from otel_train._internal.reports.sweeps import Sweep, matching
from otel_train._internal.reports.trials import Trial
from otel_train._internal.schema import curve_names, parsing
from otel_train._internal.server.library import Entry, Library
from otel_train._internal.util.wording import counted, duration, sentence

_NO_TROUBLE = "healthy", "interrupted"  # Ctrl-C is how a trial run normally ends
_OFFERED_METRICS = 50


class Asked(NamedTuple):
    q: str
    where: str
    metric: str
    mode: curve_names.Mode | None


class Row(NamedTuple):
    key: str
    tone: str
    label: str
    about: str
    verdict: str
    headline: str
    progress: str
    done: float | None
    cells: list[str]


class RunList:
    def __init__(self, library: Library, asked: Asked) -> None:
        is_whole = library.is_up_to_date()
        found = ((library.trials.get(key), entry) for key, entry in library.entries.items())
        self._entries = {trial: entry for trial, entry in found if isinstance(trial, Trial)}
        every = sorted(self._entries, key=_urgency)
        self.problems, self.notes = library.problems(), list[str]()
        self.in_trouble = sum(map(_is_in_trouble, every))
        names = dict.fromkeys(name for trial in every for name in trial.scalars)
        self.metrics = [name for name in names if curve_names.better(name)][:_OFFERED_METRICS]
        self.headings: list[str] = []
        self.rows: list[Row] = []
        try:
            self._fill(every, asked)
        except NeedsMode:
            self.notes.append(f"Say under “Best is” whether the lowest or the highest {asked.metric} is the best")
        except RecordError as error:
            self.notes.append(sentence(str(error)))
        query = {
            "id": [row.key for row in self.rows],
            "metric": [asked.metric] * bool(asked.metric),
            "mode": [asked.mode] * bool(asked.mode),
        }
        self.to_all = f"compare?{urlencode(query, doseq=True)}" if 1 < len(self.rows) <= DRAWN_RUNS else None
        parts = [counted(len(every), "run")]
        parts += [f"{running:,} running"] if (running := sum(t.figures.state == "running" for t in every)) else []
        parts += [f"{self.in_trouble:,} in trouble"] * bool(self.in_trouble)
        parts += [f"{len(self.rows):,} shown"] * (len(self.rows) < len(every))
        self.summary = ", ".join(parts) + ("" if is_whole else ". Still reading the folder")
        if is_whole and not every:
            self.notes.append("There is no run here yet. To record one: opentelemetry-instrument python train.py")

    def _fill(self, every: list[Trial], asked: Asked) -> None:
        if not every:
            return
        sweep, words = Sweep(every, None, None), _folded(asked.q).split()
        labels = sweep.labels(lambda trial: self._entries[trial].project)
        trials = [t for t in every if not words or all(map(self._searched(t, labels[t]).__contains__, words))]
        if trials and asked.where.strip():
            try:
                condition = parsing.condition(asked.where)
            except ValueError:
                raise RecordError(f"expected an option and its value, such as lr=0.01, not {asked.where!r}") from None
            trials = matching(trials, [condition], self.notes.append)
        if not trials:
            raise RecordError(f"no run matches {asked.q!r}")
        if asked.metric or len(trials) < len(every):
            sweep = Sweep(trials, asked.metric or None, asked.mode)
        if asked.metric:
            sweep.rank(by_last=False)
            if all(each.best is None for each in sweep.scores.values()):
                self.notes.append(f"No run has a value for {sweep.metric}")
        best = f"Best {sweep.score_name}" if sweep.is_curve else sweep.metric
        columns: dict[str, Callable[[Trial], str]] = {
            "ETA": _time_left,
            "Culprit": _culprit,
            best: lambda trial: tables.score(sweep.scores[trial].best),
            "Owner": lambda trial: trial.owner,
            "Time": lambda trial: duration(trial.figures.elapsed_seconds),
            "Cost": lambda trial: money(trial.figures.cost, trial.figures.currency),
            "Started (UTC)": lambda trial: trial.figures.started[:16].replace("T", " "),
        }
        cells = {heading: row for heading, cell in columns.items() if any(row := list(map(cell, sweep.trials)))}
        self.headings = list(cells)
        self.rows = [
            _row(trial, self._entries[trial], labels[trial], list(own))
            for trial, *own in zip(sweep.trials, *cells.values(), strict=True)
        ]

    def _searched(self, trial: Trial, label: str) -> str:
        ids = (link.files.header.run_id for link in trial.files.links)
        texts = label, *ids, trial.figures.state, self._entries[trial].project, trial.owner, _culprit(trial)
        return _folded(" ".join([*texts, tables.verdict(trial), _verdict(trial)]))


def _row(trial: Trial, entry: Entry, label: str, cells: list[str]) -> Row:
    figures, verdict = trial.figures, trial.verdict
    about = [entry.project, figures.state, counted(figures.world_size, "rank") * (figures.world_size > 1)]
    about += [counted(trial.attempts, "attempt") * (trial.attempts > 1), figures.id[:8]]
    planned = figures.planned_steps
    return Row(
        entry.key,
        tone(verdict) if verdict and (verdict.kind == "healthy" or _is_in_trouble(trial)) else "",
        label,
        " · ".join(filter(None, about)),
        _verdict(trial),
        verdict.headline if verdict and _is_in_trouble(trial) else "",
        f"step {figures.step:,}" + (f" of {planned:,}" if planned else ""),
        min(1.0, figures.step / planned) if planned else None,
        cells,
    )


def _verdict(trial: Trial) -> str:
    words = tables.verdict(trial).replace("_", " ").replace("unknown", "can't tell")
    return words or "reading..."


def _is_in_trouble(trial: Trial) -> bool:
    """A run that has yet to take its first step is only starting."""
    if trial.verdict is None or trial.verdict.kind in _NO_TROUBLE:
        return False
    return not (trial.verdict.kind == "unknown" and trial.figures.state == "running" and not trial.figures.steps)


def _urgency(trial: Trial) -> tuple[bool, bool, bool, float]:
    is_bad = trial.verdict is not None and tone(trial.verdict) == "bad"
    return not _is_in_trouble(trial), trial.figures.state != "running", not is_bad, -trial.files.shown.header.started


def _time_left(trial: Trial) -> str:
    """A job that stands still has none."""
    is_stuck = trial.verdict is not None and trial.verdict.kind in ("stalled", "desynchronized")
    is_going_on = trial.figures.state == "running" and not is_stuck
    return tables.known(duration, trial.figures.remaining_seconds) * is_going_on


def _culprit(trial: Trial) -> str:
    if (verdict := trial.verdict) is None or not verdict.ranks or trial.figures.world_size == 1:
        return ""
    return f"{numbers_in_words(verdict.ranks)} on {', '.join(verdict.hosts[:2])}{' and more' * bool(verdict.hosts[2:])}"


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
