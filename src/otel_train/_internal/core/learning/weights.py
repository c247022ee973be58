"""Judges what the hooks have seen of single weights: those that are never trained, and gradients that carry over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from otel_train._internal.core.intervals import Step
from otel_train._internal.core.learning.ledger import Ledger, SoFar
from otel_train._internal.core.learning.notes import Gradient, Untrained
from otel_train._internal.core.pending import value_of
from otel_train._internal.schema import mistakes, thresholds

_NAMED = 8
_CAUSES = mistakes.CUT_OFF, mistakes.NEVER_CALLED, mistakes.NO_OPTIMIZER
_EVIDENCE = (
    "No gradient has reached {names} in steps {first:,} to {last:,}, though the forward pass runs there",
    "No gradient has reached {names} in steps {first:,} to {last:,}",
    "Gradients reach {names}, and no optimizer has updated those weights in steps {first:,} to {last:,}",
)


class UntrainedWeights:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._latest: dict[int, Untrained] = {}
        self._since: list[dict[str, tuple[int, float]]] = [{} for _ in _CAUSES]  # each suspect's first step and time

    def add(self, step: Step, seen: Untrained) -> None:
        self._latest[seen.optimizer] = seen
        for at, known in enumerate(self._since):
            names = (name for each in self._latest.values() for name in each[1:4][at])
            self._since[at] = {name: known.get(name, (step.number, step.end)) for name in names}

    def judge(self, run: SoFar) -> None:
        if self._latest and run.steps > thresholds.NOT_LEARNING_MIN_STEPS:
            self._ledger.has_checked(mistakes.UNTRAINED)
        for cause, text, since in zip(_CAUSES, _EVIDENCE, self._since, strict=True):
            if sure := {name: step for name, (step, time) in since.items() if _is_sure(cause, step, time, run)}:
                first, location = min(sure.values()), next(iter(self._latest.values())).location
                self._ledger.add(cause, first, text.format(names=_listed(sure), first=first, last=run.step), location)
            else:
                self._ledger.withdraw(cause)


def _is_sure(cause: mistakes.Cause, step: int, time: float, run: SoFar) -> bool:
    """A head for a rare task also goes long without a gradient, so one that is not called waits for the run's end."""
    if run.has_completed:
        return run.step - step >= max(thresholds.NOT_LEARNING_MIN_STEPS, run.steps / 2)
    least = thresholds.UNTRAINED_MIN_STEPS if cause is mistakes.CUT_OFF else thresholds.NOT_LEARNING_MIN_STEPS
    is_long = run.step - step >= least and (run.is_over or run.time - time >= thresholds.MISTAKE_PATIENCE_SECONDS)
    return is_long and cause is not mistakes.NEVER_CALLED


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:_NAMED]) + f" and {len(every) - _NAMED:,} more" * (len(every) > _NAMED)


class CarriedGradients:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._steps: defaultdict[int, list[int]] = defaultdict(list)  # the first few with such a gradient

    def add(self, step: Step, seen: Gradient) -> None:
        norms = [value_of(each) for each in seen.before_passes]
        if None in norms or mistakes.CARRIED_OVER in self._ledger.standing:
            return
        self._ledger.has_checked(mistakes.NOT_CLEARED)
        # With another norm, the script may have cleared it and then filled it in some way that no hook has seen.
        if norms[0] == value_of(seen.at_update) and all(norms):
            (steps := self._steps[seen.optimizer]).append(step.number)
            if len(steps) >= thresholds.CARRIED_OVER_UPDATES:
                evidence = f"From step {steps[0]:,}, backward() adds to the gradient that the update before has used"
                self._ledger.add(mistakes.CARRIED_OVER, steps[0], f"{evidence}, as in {seen.name}", seen.location)
                steps.clear()
