"""Finds a last stretch of the run in which the updates change nothing."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from otel_train._internal.core.intervals import Step
from otel_train._internal.core.learning.ledger import Ledger, SoFar
from otel_train._internal.core.learning.notes import Look
from otel_train._internal.schema import thresholds
from otel_train._internal.schema.mistakes import INERT, ZERO_GRADIENTS


class _Since(NamedTuple):
    reason: str
    step: int
    time: float


class InertUpdates:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.since: _Since | None = None  # by the rate, the scaler or a lack of gradients, which each step shows
        self._zero_since: _Since | None = None  # by the looks
        self._zero_losses: tuple[_Since, int] | None = None  # the latest stretch of them, with its last step
        self._zero_looks: Counter[int] = Counter()  # in a row, by optimizer

    def step(self, step: Step, reason: str | None) -> None:
        if self.since is not None and self.since.reason != reason:
            self._ledger.withdraw(INERT[self.since.reason])
            self.since = None
        if reason is not None and self.since is None:
            self.since = _Since(reason, step.number - step.count + 1, step.end)

    def zero_loss(self, step: Step) -> None:
        """It dates the zero gradients that a later look finds."""
        goes_on = self._zero_losses and self._zero_losses[1] == step.number - step.count
        since = self._zero_losses[0] if self._zero_losses and goes_on else _Since(ZERO_GRADIENTS, step.number, step.end)
        self._zero_losses = since, step.number

    def look(self, step: Step, look: Look, is_solved: bool) -> None:
        """A hinge loss that has come down to 0 has no gradient, and nothing left to learn."""
        is_zero = look.has_only_zero_gradients and not is_solved
        self._zero_looks[look.optimizer] = (self._zero_looks[look.optimizer] + 1) * is_zero
        if not is_zero:
            self._zero_since = self._zero_losses = None
            self._ledger.withdraw(INERT[ZERO_GRADIENTS])
        elif self._zero_since is None:
            since, last = self._zero_losses or (None, 0)
            is_dated = since is not None and since.step <= step.number <= last
            self._zero_since = since if is_dated else _Since(ZERO_GRADIENTS, step.number, step.end)

    def judge(self, run: SoFar, has_rollouts: bool, location: str | None) -> None:
        all_zero = min(self._zero_looks.values(), default=0) >= thresholds.NOT_LEARNING_MIN_STEPS
        for since in filter(None, (self.since, self._zero_since if all_zero else None)):
            length, cause = run.step - since.step + 1, INERT[since.reason]
            is_unrewarded = has_rollouts and since.reason == ZERO_GRADIENTS
            least = thresholds.UNREWARDED_MIN_STEPS if is_unrewarded else thresholds.NOT_LEARNING_MIN_STEPS
            if run.is_over:
                is_long = length >= thresholds.NOT_LEARNING_LAST_SHARE * run.steps
            else:
                is_long = run.time - since.time >= thresholds.MISTAKE_PATIENCE_SECONDS
            if is_long and length > least:
                evidence = f"{cause.headline} from step {since.step:,} to {run.step:,}"
                self._ledger.add(cause, since.step, evidence, location)
            else:
                self._ledger.withdraw(cause)
