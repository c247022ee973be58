"""Follows the variable that a script's loop counts with, such as `iter_num` or `global_step`."""

from __future__ import annotations

from collections.abc import Callable

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.facts import LoopCounter
from otel_train._internal.schema.sources import from_option

_FIRST_MOVES, _LATER_EVERY = 16, 64


class LoopVariable:
    """How many steps one of its units takes is measured: it may count epochs, micro-batches or a simulator's steps."""

    def __init__(
        self,
        limit: str,
        total: int,
        read: Callable[[], object],
        whole_rollouts: Callable[[float], int] | None = None,
    ) -> None:
        """`whole_rollouts`: how the loop rounds its total, where the variable moves by a rollout at a time."""
        self._counter = LoopCounter(from_option(limit), total)
        self._total, self._read, self._whole_rollouts = total, read, whole_rollouts
        self._latest: object = None
        self._from_zero = False
        self._moves = -1
        self._is_over = False

    def look(self, emit: Emitter) -> None:
        """Call it just before each update is emitted."""
        if (value := self._read()) is not self._latest and not self._is_over:
            self._changed(emit, value)

    def _changed(self, emit: Emitter, value: object) -> None:
        before, self._latest = self._latest, value
        if type(value) is not int or (type(before) is int and not before <= value <= 2 * self._total):
            self._is_over = True  # it belongs to an inner loop, or to something else
            emit.counter_end(self._counter)
        elif type(before) is not int:
            self._moves, self._from_zero = 0, value != 1 and self._whole_rollouts is None
            if self._whole_rollouts is None:
                emit.counter_begin(self._counter, value - 1 + self._from_zero)
        elif value > before:
            self._moves += 1
            if self._moves == 1 and self._whole_rollouts is not None:
                jump = value - before
                self._counter.total = before + self._whole_rollouts((self._total - before) / jump) * jump
                emit.counter_begin(self._counter, before)
            elif self._moves <= _FIRST_MOVES or not self._moves % _LATER_EVERY:
                # A rollout is counted before it is trained on.
                emit.counter_move(self._counter, before if self._whole_rollouts else value - 1 + self._from_zero)
