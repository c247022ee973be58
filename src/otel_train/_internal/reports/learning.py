"""The part of a report that says whether the run learnt, and what was run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from otel_train._internal.diagnosis.learning.best_checkpoint import Choice, choose
from otel_train._internal.diagnosis.learning.overfitting import Overfitting, overfitting
from otel_train._internal.records.job.attempts import Attempt, Job
from otel_train._internal.records.ranks import Rank
from otel_train._internal.reports import choices
from otel_train._internal.schema import curve_names
from otel_train._internal.schema.curve_names import LOSS, Mode
from otel_train._internal.util.wording import counted, value_in_words

_NAMED_STEPS = 6


class Learning:
    def __init__(self, job: Job, metric: str | None, mode: Mode | None) -> None:
        self._job, found = job, job.scalars()
        self._curve = functools.cache(job.curve)
        self.scalars = {name: found[name] for name in sorted(found, key=in_order)}
        self.metric = choices.named(metric, self.scalars, "metric") if metric else choices.validation_metric(found)
        self.mode = choices.mode_of(self.metric, mode) if self.metric else None
        self.choice, self.overfitting = self._choice(), self._overfitting()

    def mode_for(self, name: str) -> Mode | None:
        return self.mode if name == self.metric else curve_names.better(name)

    def _choice(self) -> Choice:
        """An old record does not say at which step a value was logged."""
        if self.metric is None or self.mode is None or not (known := self.scalars[self.metric]).exact:
            return Choice()
        curve = self._curve(self.metric)
        return (
            choose(self._job.attempts, self.metric, self.mode, curve, known.best(self.mode)[1]) if curve else Choice()
        )

    def _overfitting(self) -> Overfitting | None:
        is_held_out = self.metric is not None and curve_names.validation_rank(self.metric) is not None
        metric = self.metric if is_held_out else choices.validation_metric(self.scalars)
        if metric is None or (mode := self.mode_for(metric)) is None:
            return None
        logged = (name for name in self.scalars if curve_names.quantity(name) == LOSS)
        loss = next((name for name in (LOSS, *logged) if name in self.scalars and _is_of_training(name)), None)
        held_out, training = self._curve(metric), loss and self._curve(loss)
        return overfitting(metric, mode, held_out, training) if held_out and training else None

    def rows(self) -> Iterator[list[str]]:
        """Each value's name, its last, and its best with the step. Where none is better, its range."""
        for name, each in self.scalars.items():
            best, step = each.best(self.mode_for(name))
            last = "not finite" if each.last is None else value_in_words(each.last)
            if best is not None:
                yield [
                    name,
                    last,
                    value_in_words(best),
                    f"at step {step:,}" + ", as the mean of its batches" * each.mean_of_batches,
                ]
            elif each.min is None or each.max is None or each.min == each.max:
                yield [name, last, "", ""]
            else:
                yield [name, last, "", f"lowest {value_in_words(each.min)}, highest {value_in_words(each.max)}"]

    def origin_of_curves(self) -> str:
        ranks = sorted({each.rank for each in self.scalars.values()})
        notes = [f"values from rank {' and '.join(map(str, ranks))}"] * (self._job.run.world_size > 1)
        is_old = any(not each.exact for each in self.scalars.values())
        return "; ".join(notes + ["this old record has only a sample of the values"] * is_old)

    def caveat(self) -> str:
        is_mean = len(self._job.run.ranks) > 1 and LOSS in self.scalars
        return self.origin_of_curves() + "; the last loss is the mean of the ranks" * is_mean

    def conclusions(self) -> Iterator[tuple[str, str]]:
        """Each with its tone."""
        if (turn := self.overfitting) is not None:
            best, last, then, now = map(value_in_words, (turn.best, turn.last, turn.loss_at_best, turn.loss_at_last))
            worse = f"{turn.metric} {'rose' if turn.last > turn.best else 'fell'} from {best}"
            fell = f"while the training loss fell from {then} to {now}"
            yield "warning", f"Overfitting: {worse} at step {turn.best_step:,} to {last}, {fell}"
        if self.metric and self.scalars[self.metric].exact:
            yield from self._of_checkpoints(self.metric)

    def _of_checkpoints(self, metric: str) -> Iterator[tuple[str, str]]:
        save, attempt, nearest, judged, saves = self.choice
        top, top_step = self.scalars[metric].best(self.mode)
        is_partial = judged is not None and 0 < len(judged) < saves and not (save and save.step == top_step)
        if judged and is_partial:
            steps = ", ".join(f"{each:,}" for each in judged[:_NAMED_STEPS]) + ", ..." * bool(judged[_NAMED_STEPS:])
            which = f"{len(judged):,} of {counted(saves, 'save')} can be judged"
            yield "", f"Only {which}, since {metric} was logged at their steps: {steps}"
        if save and attempt:
            subject = "The best of those" if is_partial else "The best checkpoint"
            where = f", in steps of attempt {attempt.number} that were thrown away" * (save.step > attempt.kept_until)
            score = f"from step {save.step:,}{where}: {metric} {value_in_words(save.value)}"
            yield "" if nearest else "good", f"{subject} that is still there is {save.path}, {score}"
        elif any(each.run.saved_step for each in self._job.attempts):
            wanted = f"good weights from a step at which {metric} was logged"
            yield "", f"No best checkpoint: no file that can be found from here has {wanted}"
        if nearest and top is not None:
            best = f"The best {metric}, {value_in_words(top)}, was at step {top_step:,}"
            yield (
                "good",
                f"{best}. The nearest save is {nearest.path}, from step {nearest.step:,}; it was not evaluated",
            )

    def as_json(self) -> dict[str, Any]:
        lead, choice, attempts = self._job.run.lead, self.choice, self._job.attempts
        logged = [(attempt, attempt.run.lead.logged()) for attempt in attempts]

        def timed(attempt: Attempt, interval: Any) -> dict[str, Any]:
            seconds = round(max(0.0, interval.end - interval.start), 6)
            return {"time": round(attempt.begins + interval.start, 6), "seconds": seconds} | origin(
                self._job, attempt, getattr(interval, "step_number", None)
            )

        return {
            "scalars": {
                name: dataclasses.asdict(each)
                | dict(zip(("best", "best_step"), each.best(self.mode_for(name)), strict=True))
                for name, each in self.scalars.items()
            },
            "metric": self.metric,
            "best_checkpoint": choice.best and dataclasses.asdict(choice.best),
            "nearest_checkpoint": choice.nearest and dataclasses.asdict(choice.nearest),
            "judged_checkpoint_steps": choice.judged,
            "overfitting": self.overfitting and dataclasses.asdict(self.overfitting),
            "epochs": [
                {
                    "number": each.number,
                    "steps": each.steps,
                    **timed(attempt, each),
                    "mean_loss": each.loss_sum / each.losses if each.losses and each.loss_sum is not None else None,
                    "scalars": each.scalars,
                }
                for attempt, own in logged
                for each in own.epochs
            ],
            "evaluations": [
                {"step": each.step_number, **timed(attempt, each)}
                for attempt, own in logged
                for each in own.evaluations
            ],
            "checkpoints": [
                {
                    "step": each.step_number,
                    **timed(attempt, each),
                    "path": each.path,
                    "bytes": each.size,
                    "error": each.error,
                }
                for attempt in attempts
                for each in attempt.run.saves()
            ],
            "code": lead.code
            and {"commit": lead.code.commit, "dirty": lead.code.dirty, "versions": lead.code.versions},
        }


def origin(job: Job, attempt: Attempt, step: int | None) -> dict[str, Any]:
    """The keys that an entry of a list in `--json` has in a job of several attempts."""
    thrown_away = None if step is None else step > attempt.kept_until
    return {"attempt": attempt.number, "thrown_away": thrown_away} if len(job.attempts) > 1 else {}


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
