"""Finds a model that was trained in training mode, and then goes on in eval mode."""

from __future__ import annotations

from dataclasses import dataclass

from otel_train._internal.core.facts import Call, Optimizer
from otel_train._internal.core.learning.ledger import Ledger
from otel_train._internal.schema import mistakes, thresholds


@dataclass
class _InEval:
    call: Call
    first_step: int = 0
    updates: int = 0


class Modes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._trained: set[int] = set()
        self.in_eval: dict[int, _InEval] = {}  # by model. While there is any, each update must be passed on

    def called(self, call: Call) -> None:
        if call.heeds_mode is None:
            return
        self._ledger.has_checked(mistakes.WRONG_MODE)
        if call.train_mode or not call.heeds_mode:
            self._trained.update([call.model] * call.train_mode)
            self.in_eval.pop(call.model, None)
        elif call.model in self._trained:
            self.in_eval.setdefault(call.model, _InEval(call))

    def updated(self, optimizer: Optimizer, existing: int, step: int) -> None:
        """A GAN may well keep one half in eval mode while it updates the other."""
        for model, seen in list(self.in_eval.items()):
            if existing == 1 or not optimizer.parameters.keys().isdisjoint(seen.call.parameters or ()):
                seen.first_step, seen.updates = seen.first_step or step, seen.updates + 1
            if seen.updates >= thresholds.WRONG_MODE_UPDATES:
                del self.in_eval[model]
                evidence = (
                    f"From step {seen.first_step:,} it is updated in eval mode, so its dropout or batch norm is off"
                )
                if mistakes.LEFT_IN_EVAL not in self._ledger.standing:
                    self._ledger.add(mistakes.LEFT_IN_EVAL, seen.first_step, evidence, optimizer.location)
