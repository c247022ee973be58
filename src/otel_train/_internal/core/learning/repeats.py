"""Finds data that comes twice: in each epoch's order, from a loader's workers, or on another rank."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable

from otel_train._internal.core.facts import Pass
from otel_train._internal.core.learning.ledger import Ledger
from otel_train._internal.core.learning.notes import Inputs
from otel_train._internal.core.pending import value_of
from otel_train._internal.schema import mistakes
from otel_train._internal.schema.thresholds import FIRST_BATCHES

_LEAST_INDICES = 12  # two shuffles of so many agree once in half a billion
_LEAST_VALUES = 64  # a digest of fewer might be guessed
_MAX_LOADERS = 64


class Repeats:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._latest: dict[Hashable, Pass] = {}  # by the dataset and the line that iterates over it
        self._undecided: list[tuple[Pass, Pass | None, int]] = []  # each with the pass before, and its first step

    def pass_began(self, data: Pass, step: int) -> None:
        if (order := data.order) is None:
            return
        self._ledger.has_checked(mistakes.DUPLICATE_DATA)
        earlier, self._latest[order.key] = self._latest.pop(order.key, None), data
        if len(self._latest) > _MAX_LOADERS:
            del self._latest[next(iter(self._latest))]
        self.judge()
        self._undecided = [*self._undecided[-_MAX_LOADERS:], (data, earlier, step)]

    def judge(self) -> None:
        self._undecided = [each for each in self._undecided if not self._is_decided(*each)]

    def _is_decided(self, data: Pass, earlier: Pass | None, step: int) -> bool:
        if (order := data.order) is None:
            return True
        if order.repeating_workers:
            evidence = f"At step {step:,}, each of the loader's {order.repeating_workers} workers gave the same batches"
            self._ledger.add(mistakes.SAME_IN_WORKERS, step, evidence, order.location)
        if order.is_shuffled and earlier is not None and earlier.order is not None and earlier.fetches > 1:
            first, again = (list(itertools.chain(*each.first_indices())) for each in (earlier.order, order))
            if first[: len(again)] != again[: len(first)]:
                self._ledger.withdraw(mistakes.SAME_SHUFFLE)
            elif len(set(first[: len(again)])) >= _LEAST_INDICES and mistakes.SAME_SHUFFLE not in self._ledger.standing:
                evidence = f"The epoch that begins at step {step:,} has its samples in the order of the epoch before"
                self._ledger.add(mistakes.SAME_SHUFFLE, step, evidence, order.location)
        return data.end is not None or not order.is_opening(data.fetches)


class Fingerprints:
    """Of the models' inputs, in a run's first steps and in a few later ones. They are keyed before they are kept."""

    def __init__(self) -> None:
        self.by_step: dict[int, bytes] = {}  # by the steps since the run began
        self.replicas: int | None = None
        self._values = 0

    def add(self, step: int, inputs: Inputs) -> None:
        if None not in (digests := [value_of(each) for each in inputs.digests]):
            self.by_step[step] = hashlib.sha256(self.by_step.get(step, b"") + ascii(digests).encode()).digest()
            if step <= FIRST_BATCHES:
                self._values += inputs.values
                self.replicas = inputs.replicas if self.replicas is None else self.replicas

    def of_first_steps(self) -> bytes | None:
        """None until they are over, and for a batch that never changes, which ranks may well share."""
        first = [digest for step, digest in self.by_step.items() if step <= FIRST_BATCHES]
        is_over = max(self.by_step, default=0) > FIRST_BATCHES
        return b"".join(first) if is_over and len(set(first)) > 1 and self._values >= _LEAST_VALUES else None
