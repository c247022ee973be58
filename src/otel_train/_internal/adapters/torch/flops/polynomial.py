"""Learns a model's FLOPs as a polynomial of its inputs' sizes, so that not every shape has to be counted.

The arithmetic is exact, modulo a prime above any count: the counts either lie on one polynomial or they don't.
"""

from __future__ import annotations

import itertools
import math

_PRIME = 2**127 - 1
_DEGREE = 3  # attention: batch size, and length squared
_MAX_VARIABLES = 4
_MAX_COUNTS = 128
CONFIRMATIONS = 4


class Polynomial:
    def __init__(self) -> None:
        self.refuted = False  # the counts fit no such polynomial
        self._counts: dict[tuple[int, ...], int] = {}
        self._leaders: list[int] = []  # for each size, the first that has always been equal to it
        self._bounds: list[tuple[int, int]] = []
        self._terms: list[tuple[int, ...]] = []
        self._rows: list[tuple[int, list[int]]] = []  # in echelon form, each with its pivot
        self._confirmed = 0

    def add(self, sizes: tuple[int, ...], flops: int) -> None:
        if self.refuted or sizes in self._counts:
            return
        if len(self._counts) >= _MAX_COUNTS:
            self.refuted = self.predict(sizes) not in (None, flops)
            return
        self._counts[sizes] = flops
        columns = list(zip(*self._counts, strict=True))
        self._bounds = [(min(column), max(column)) for column in columns]
        self._leaders = [columns.index(column) for column in columns]
        variables = sorted({at for at in self._leaders if len(set(columns[at])) > 1})
        if len(variables) > _MAX_VARIABLES:
            self.refuted = True
            return
        terms = [
            term for degree in range(_DEGREE + 1) for term in itertools.combinations_with_replacement(variables, degree)
        ]
        fresh = {sizes: flops}
        if terms != self._terms:
            self._terms, self._rows, self._confirmed, fresh = terms, [], 0, self._counts
        for each in fresh.items():
            self._take(*each)

    def predict(self, sizes: tuple[int, ...]) -> int | None:
        """Only between sizes that were counted, and once further counts have matched to the last digit."""
        if self.refuted or self._confirmed < CONFIRMATIONS:
            return None
        for size, leader, (low, high) in zip(sizes, self._leaders, self._bounds, strict=True):
            if size != sizes[leader] or not low <= size <= high:
                return None
        *left_over, negated = self._reduced(sizes, 0)
        flops = -negated % _PRIME
        return None if any(left_over) or flops >= 2**80 else flops

    def _take(self, sizes: tuple[int, ...], flops: int) -> None:
        row = self._reduced(sizes, flops)
        pivot = next((at for at, value in enumerate(row[:-1]) if value), None)
        if pivot is not None:
            inverse = pow(row[pivot], -1, _PRIME)
            self._rows.append((pivot, [value * inverse % _PRIME for value in row]))
        elif row[-1]:
            self.refuted = True
        else:
            self._confirmed += 1

    def _reduced(self, sizes: tuple[int, ...], flops: int) -> list[int]:
        row = [*(math.prod(sizes[at] for at in term) for term in self._terms), flops]
        for pivot, known in self._rows:
            if factor := row[pivot]:
                row = [(value - factor * other) % _PRIME for value, other in zip(row, known, strict=True)]
        return row
