"""Hands each finished step's notes to the checks, once their values have arrived."""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Callable

from otel_train._internal.core.figures.curves import Curves
from otel_train._internal.core.intervals import Step
from otel_train._internal.core.learning import notes, resuming
from otel_train._internal.core.learning.layers import LayerHistory
from otel_train._internal.core.learning.ledger import Ledger, SoFar
from otel_train._internal.core.learning.modes import Modes
from otel_train._internal.core.learning.repeats import Fingerprints, Repeats
from otel_train._internal.core.learning.updates import InertUpdates
from otel_train._internal.core.learning.weights import CarriedGradients, UntrainedWeights
from otel_train._internal.core.pending import value_of
from otel_train._internal.schema import mistakes
from otel_train._internal.schema.record_format import Restored
from otel_train._internal.schema.thresholds import FIRST_BATCHES

_MAX_WAITING = 1024


class LearningWatch:
    def __init__(self, curves: Curves) -> None:
        self.ledger = ledger = Ledger()
        self.modes, self.repeats = Modes(ledger), Repeats(ledger)
        self.layers, self.inputs = LayerHistory(), Fingerprints()
        self.gradient_norm: float | None = None  # at the latest look, of a script that gives none itself
        self.script_has_norm = False
        self.is_a_stage: Callable[[], bool] = bool  # of a pipeline, whose norm is only a part of the model's
        self.first_weights: bytes | None = None
        self.is_sharded = False
        self.shares_batches = False  # with another rank. Set by the thread that has asked the others
        self._curves, self._first_step = curves, 1
        self._first_look = 0
        self._inert, self._untrained = InertUpdates(ledger), UntrainedWeights(ledger)
        self._carried = CarriedGradients(ledger)
        self._starts: list[notes.Start] = []
        self._waiting: deque[tuple[Step, int, bool]] = deque(maxlen=_MAX_WAITING)

    @property
    def restored(self) -> Restored | None:
        return resuming.restored(self._starts)

    def step(self, step: Step, done: int, is_solved: bool) -> None:
        """`done`: the steps since the run began. `is_solved`: the loss has come down to 0 bit by bit."""
        if (reason := step.inert or (mistakes.SKIPPED if value_of(step.skipped) else None)) or self._inert.since:
            self._inert.step(step, reason)
        if step.loss == 0:
            self._inert.zero_loss(step)
        if step.notes:
            self._waiting.append((step, done, is_solved))
            self._take_arrived()

    def judge(self, run: SoFar, has_rollouts: bool, location: str | None) -> None:
        self._take_arrived()
        self._inert.judge(run, has_rollouts, location)
        self._untrained.judge(run)
        self.repeats.judge()
        if self.shares_batches:
            evidence = f"Another rank's model was given the same inputs in each of the first {FIRST_BATCHES} steps"
            self.ledger.add(mistakes.SAME_ON_RANKS, self._first_step, evidence, location)
        if run.is_over:
            self.layers.keep_recent()

    def judge_resume(self, trainer_resumes: bool) -> None:
        if (seen := self.restored) is not None and (seen.anything or trainer_resumes):
            for cause, evidence in resuming.losses(seen, seen.loaded_rate, is_own_file=False):
                self.ledger.add(cause, self._first_step, evidence, seen.location)

    def _take_arrived(self) -> None:
        while self._waiting and all(map(notes.has_arrived, self._waiting[0][0].notes)):
            step, done, is_solved = self._waiting.popleft()
            self._first_step = step.number - done + 1
            if not self._first_look and any(isinstance(each, notes.Start) for each in step.notes):
                self._first_look = done  # a scaler may have skipped the updates before
            for note in step.notes:
                self._take(note, step, done, is_solved)
            if looks := [each for each in step.notes if isinstance(each, notes.Look)]:
                norm = self.layers.add(step.number, looks)
                norm = None if self.is_a_stage() else norm
                # A scaler expects overflows, and skips those updates.
                if norm is not None and not self.script_has_norm and (math.isfinite(norm) or step.skipped is None):
                    self.gradient_norm = norm
                    self._curves.add_gradient_norm((done, step.end, norm))

    def _take(self, note: notes.Note, step: Step, done: int, is_solved: bool) -> None:
        if isinstance(note, notes.Look):
            self._inert.look(step, note, is_solved)
            self.ledger.has_checked(mistakes.NOT_LEARNING)
        elif isinstance(note, notes.Gradient):
            self._carried.add(step, note)
        elif isinstance(note, notes.Untrained):
            self._untrained.add(step, note)
        elif isinstance(note, notes.Inputs):
            self.inputs.add(done, note)
        elif isinstance(note, notes.Start) and done == self._first_look:
            self._starts.append(note)
            self.ledger.has_checked(mistakes.BAD_RESUME)
        elif isinstance(note, notes.FirstWeights) and done == self._first_look:
            sums = [each.values for each in note.checksums]
            known = (self.first_weights or b"") + ascii(sums).encode()
            self.first_weights, self.is_sharded = hashlib.sha256(known).digest(), note.is_sharded
