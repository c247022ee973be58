"""The part of a report that says whether the run learnt, and what was run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from otel_train._internal.diagnosis.checkpoints import BestCheckpoint, best_checkpoint
from otel_train._internal.diagnosis.learning.overfitting import Overfitting, overfitting
from otel_train._internal.records.curves import Curve, Values
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports import choices
from otel_train._internal.schema import curve_names
from otel_train._internal.schema.curve_names import LOSS, Mode
from otel_train._internal.util.wording import value_in_words


class Learning:
    def __init__(self, run: RecordedRun, job_runs: list[RecordedRun], metric: str | None, mode: Mode | None) -> None:
        self._run, self._typed, self._given_mode = run, metric, mode
        self._values = {each: Values(each) for each in job_runs}
        self.catch_up()

    def catch_up(self) -> None:
        self.curves_of = functools.cache(lambda run: self._values[run].curves())
        found = self._values[self._run].scalars()
        self.scalars = {name: found[name] for name in sorted(found, key=in_order)}
        self.metric = choices.named(self._typed, self.scalars, "metric") if self._typed else None
        self.metric = self.metric or choices.validation_metric(self.scalars)
        self.mode = choices.mode_of(self.metric, self._given_mode) if self.metric else None
        self.best_checkpoint, self.overfitting = self._best_checkpoint(), self._overfitting()

    def mode_for(self, name: str) -> Mode | None:
        return self.mode if name == self.metric else curve_names.better(name)

    def _best_checkpoint(self) -> BestCheckpoint | None:
        """Of all the job's runs. An old record does not say at which step a value was logged."""
        if self.metric is None or self.mode is None or not self.scalars[self.metric].exact:
            return None
        curves = {run: self.curves_of(run).get(self.metric) for run in self._values}
        found = [best_checkpoint(run, self.metric, self.mode, curve) for run, curve in curves.items() if curve]
        return (min if self.mode == "min" else max)(filter(None, found), key=lambda each: each.value, default=None)

    def _overfitting(self) -> Overfitting | None:
        is_held_out = self.metric is not None and curve_names.validation_rank(self.metric) is not None
        metric = self.metric if is_held_out else choices.validation_metric(self.scalars)
        if metric is None or (mode := self.mode_for(metric)) is None:
            return None
        curves: dict[str, Curve] = self.curves_of(self._run)
        logged = (name for name in curves if curve_names.quantity(name) == LOSS)
        loss = next((name for name in (LOSS, *logged) if name in curves and _is_of_training(name)), None)
        return overfitting(metric, mode, curves[metric], curves[loss]) if loss and metric in curves else None

    def rows(self) -> Iterator[list[str]]:
        """Each value's name, its last, and its best with the step. Where none is better, its range."""
        for name, each in self.scalars.items():
            best, step = each.best(self.mode_for(name))
            last = "not finite" if each.last is None else value_in_words(each.last)
            if best is not None:
                yield [name, last, value_in_words(best), f"at step {step:,}"]
            elif each.min is None or each.max is None or each.min == each.max:
                yield [name, last, "", ""]
            else:
                yield [name, last, "", f"lowest {value_in_words(each.min)}, highest {value_in_words(each.max)}"]

    def caveat(self) -> str:
        ranks = sorted({each.rank for each in self.scalars.values()})
        notes = [f"values from rank {' and '.join(map(str, ranks))}"] * (self._run.world_size > 1)
        notes += ["this old record has only a sample of the values"] * any(
            not each.exact for each in self.scalars.values()
        )
        return "; ".join(notes)

    def conclusions(self) -> Iterator[tuple[str, str]]:
        """Each with its tone."""
        if (turn := self.overfitting) is not None:
            best, last, then, now = map(value_in_words, (turn.best, turn.last, turn.loss_at_best, turn.loss_at_last))
            worse = f"{turn.metric} {'rose' if turn.last > turn.best else 'fell'} from {best}"
            fell = f"while the training loss fell from {then} to {now}"
            yield "warning", f"Overfitting: {worse} at step {turn.best_step:,} to {last}, {fell}"
        if (save := self.best_checkpoint) is not None:
            score = f"{save.metric} {value_in_words(save.value)}"
            yield "good", f"The best checkpoint that is still there is {save.path}, from step {save.step:,}: {score}"
        elif self.metric and self._run.saved_step and self.scalars[self.metric].exact:
            wanted = f"good weights from a step at which {self.metric} was logged"
            yield "", f"No best checkpoint: no file that can be found from here has {wanted}"

    def as_json(self) -> dict[str, Any]:
        values, lead = self._values[self._run], self._run.lead
        return {
            "scalars": {
                name: dataclasses.asdict(each)
                | dict(zip(("best", "best_step"), each.best(self.mode_for(name)), strict=True))
                for name, each in self.scalars.items()
            },
            "metric": self.metric,
            "best_checkpoint": self.best_checkpoint and dataclasses.asdict(self.best_checkpoint),
            "overfitting": self.overfitting and dataclasses.asdict(self.overfitting),
            "epochs": [
                {
                    "number": each.number,
                    "steps": each.steps,
                    **_times(each),
                    "mean_loss": each.loss_sum / each.losses if each.losses and each.loss_sum is not None else None,
                    "scalars": each.scalars,
                }
                for each in values.epochs()
            ],
            "evaluations": [{"step": each.step_number, **_times(each)} for each in values.evaluations()],
            "checkpoints": [
                {"step": each.step_number, **_times(each), "path": each.path, "bytes": each.size, "error": each.error}
                for each in self._run.checkpoints()
                if each.operation == "save"
            ],
            "code": lead.code
            and {"commit": lead.code.commit, "dirty": lead.code.dirty, "versions": lead.code.versions},
        }


def in_order(name: str) -> tuple[int, bool, str]:
    """The losses, then the other scores, then the rest."""
    kind = 0 if name == LOSS else 1 if curve_names.is_loss(name) else 2 if curve_names.better(name) else 3
    return kind, name not in curve_names.OWN, name


def code_in_words(rank: Rank) -> str:
    if (code := rank.code) is None:
        return ""
    commit = [f"commit {code.commit[:10]}{' with uncommitted changes' * bool(code.dirty)}"] if code.commit else []
    return ", ".join([*commit, *(f"{name} {version}" for name, version in code.versions.items())])


def _is_of_training(name: str) -> bool:
    return curve_names.validation_rank(name) is None


def _times(interval: Any) -> dict[str, float]:
    return {"time": interval.start, "seconds": round(max(0.0, interval.end - interval.start), 6)}
