"""Matches a loader's batches with the model calls of one backward pass, to count the samples that it trained on."""

from __future__ import annotations

from otel_train._internal.core.facts import Call, Pass
from otel_train._internal.core.pending import UNKNOWN, Value

_MAX_VIEWS = 3  # calls of one model on the same samples, such as a triplet's


class ModelInput:
    """What the first model that is called with gradients was given."""

    __slots__ = ("calls", "chained", "first", "sizes", "total_rows")

    def __init__(self, first: Call) -> None:
        self.first, self.sizes = first, first.sizes
        self.calls = self.total_rows = 0
        self.chained = False

    def add(self, call: Call) -> None:
        if call is not self.first:
            self.sizes = self.sizes | call.sizes
        if call.model == self.first.model:
            self.calls += 1
            self.total_rows += call.rows or 0
            self.chained = self.chained or call.chained

    def samples(self) -> Value:
        first = self.first
        if first.rows is None:
            return UNKNOWN
        if first.micro_batch:
            return self.total_rows
        if self.calls <= _MAX_VIEWS or self.chained:
            return first.rows
        # One row at a time is an episode. Larger calls may be parts of a batch, or the same batch again.
        return self.calls if self.total_rows == self.calls else UNKNOWN

    def is_part_of(self, samples: int) -> bool:
        """Whether it is only some of a batch of that size. One row may hold a whole batch, packed."""
        return 1 < self.total_rows < samples and samples not in self.sizes


def side_calls(calls: list[Call]) -> set[Call]:
    """Those of a target network or a teacher that runs with gradients left on. Its input is not what is trained on."""
    if not (others := [call for call in calls if not call.optimized]):
        return set()
    trained = [call for call in calls if call.optimized]
    sizes, reads_tokens = set(map(_size, trained)), any(call.length is not None for call in trained)
    return {call for call in others if (reads_tokens and call.length is not None) or _size(call) in sizes - {None}}


def _size(call: Call) -> int | None:
    return sum(each.size for each in call.parameters.values()) if call.parameters else None


def take_batch(data: Pass, rows: int, may_join: bool) -> int | None:
    """Remove the batch that was trained on from those that a loader has given, and give its size.

    Two batches wait, and the model gets twice the rows. Either the script has joined them, or it reads ahead and makes
    two rows of each sample, as of a chosen and a rejected answer. Only the next backward pass shows which.
    """
    waiting, joined, data.joined = data.batches, data.joined, 0
    if joined and len(waiting) == 1 and waiting[0] != rows:
        data.reads_ahead = True
        waiting.extendleft([0] * joined)  # they have been counted
    samples = waiting.popleft()
    if waiting and rows and samples != rows and samples != 0:
        if may_join and not data.reads_ahead and None not in waiting and sum(filter(None, [samples, *waiting])) == rows:
            data.joined = len(waiting)
            waiting.clear()
            return rows
        while rows in waiting and samples != rows:  # the script skipped some
            samples = waiting.popleft()
    return samples


def place_taken(data: Pass, waiting: int, in_fit: bool) -> int | None:
    """Of the batch that `take_batch` has just taken. Where several waited, the loop may have skipped some instead."""
    data.first_waiting = data.first_waiting or waiting
    ahead = data.first_waiting - 1 if in_fit else data.order.reads_ahead if data.order else 0
    return data.fetches - waiting if waiting - 1 == len(data.batches) <= ahead else None
