"""Which of one optimizer's updates are looked at, and all that is noted at those."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from otel_train._internal.adapters.torch.learning.clearing import FollowedGradient, to_follow
from otel_train._internal.adapters.torch.learning.names import Weight, blocks_of, joined
from otel_train._internal.adapters.torch.learning.norms import Member, Reading, paid_after
from otel_train._internal.adapters.torch.learning.untrained import Suspects
from otel_train._internal.adapters.torch.optim.registry import OptimizerInfo, parameters_of
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.learning.notes import Gradient, Look, Untrained
from otel_train._internal.core.pending import Value, is_ready, value_of
from otel_train._internal.schema import thresholds

_LOOKS_IN_A_DOUBLING = 4
_EARLY_UPDATES, _LATER_STRIDE = 128, 512  # a look costs what 20 steps of the other hooks do
_STRIDE_FOR_A_TENSOR = 32
_SECONDS_APART = 20.0
_GLANCED_WEIGHTS = 8
_UNNAMED = "other parameters"


class Names(NamedTuple):
    """Of all that a run trains."""

    weights: dict[int, Weight]
    optimized: set[int]  # by any optimizer, now or earlier in the run
    blocks: dict[int, str]
    in_all: dict[str, int]
    called: Collection[int]  # the layers that a training step was seen to call


def named(weights: dict[int, Weight], held: set[int], optimized: set[int], called: Collection[int]) -> Names:
    """`held`: by the run's optimizers. Frozen weights count too, since a GAN may freeze each half in turn."""
    blocks = dict.fromkeys(held, _UNNAMED) | blocks_of({key: each for key, each in weights.items() if key in held})
    return Names(weights, optimized, blocks, Counter(blocks.values()), called)


def next_look(updates: int, update_seconds: float, tensors: int, paid_after: float) -> int:
    """At a multiple of a power of two, so that ranks whose clocks differ still have most looks in common."""
    least = _LATER_STRIDE if updates >= _EARLY_UPDATES else 0
    by_count = max(updates / _LOOKS_IN_A_DOUBLING, least, least and tensors * _STRIDE_FOR_A_TENSOR)
    most = min(by_count, max(_SECONDS_APART, paid_after) / update_seconds)
    stride = 1 << max(0, int(most).bit_length() - 1)
    return (updates // stride + 1) * stride


class UpdateWatch:
    def __init__(self, number: int, reads_norms: bool, made_at: str | None) -> None:
        self.number, self._reads_norms, self._made_at = number, reads_norms, made_at
        self.scheduled = 1  # the update of the next look
        self._glance_at, self._glances_apart = math.inf, 1  # at one gradient, where a large model's looks are far apart
        self._glanced: Value | None = None  # its norm
        self._was_zero = self.wants_extra = False
        self.reading: Reading | None = None  # of the coming update
        self.read_at = 0.0
        self.is_open = False  # that update is under way
        self.followed: FollowedGradient | None = None
        self._carried = 0  # updates in a row at which that gradient may not have been cleared
        self._was_cleared = False
        self._zero_looks = 0
        self._awaited: Look | None = None
        self._suspects = Suspects()
        self._untrained: Untrained | None = None
        self._planned_at = 0, perf_counter()

    def next_visit(self, updates: int) -> int:
        """The update after which `updated` is to be called."""
        needs_each = self.followed or self._awaited or self._suspects or self._glanced is not None
        return updates + 1 if needs_each else int(min(self.scheduled - 1, self._glance_at))

    def read_gradients(self, optimizer: Any, names: Names, scale: Value | None) -> None:
        held = [each for each in parameters_of(optimizer) if id(each) in names.blocks]
        shards = {key: names.weights[key].flat_shards for key in map(id, held) if key in names.weights}
        members = [Member(names.blocks[id(each)], each, shards.get(id(each), 1)) for each in held if each.requires_grad]
        look = Look(self.number, 0, False, False, Counter(names.blocks[id(each)] for each in held), names.in_all)
        self.reading, self.read_at = Reading(look, members) if members else None, perf_counter()
        if self.reading is not None and self._reads_norms:
            self.reading.read_gradients(scale)

    def read_weights(self, updates: int, may_copy: bool) -> None:
        self.is_open = True
        if (reading := self.reading) is not None and self._reads_norms:
            is_scheduled = updates >= self.scheduled
            reading.look.updates = self.scheduled if is_scheduled else updates
            reading.look.is_extra = not is_scheduled and not self._zero_looks
            reading.read_weights(may_copy)

    def updated(self, emit: Emitter, known: OptimizerInfo, optimizer: Any, names: Names, is_stale: bool) -> None:
        """`is_stale`: the optimizers have changed since the names were found."""
        followed, self.followed = self.followed, None
        is_news = followed is not None and not (followed.is_cleared and self._was_cleared)
        if followed is not None and is_news and (norms := followed.before_passes()):
            self._was_cleared = followed.is_cleared
            emit.note(
                Gradient(
                    self.number,
                    followed.name,
                    followed.at_update,
                    norms,
                    known.described.location if known.described else None,
                )
            )
        is_in_doubt = (
            followed is not None and not followed.is_cleared and self._carried < thresholds.CARRIED_OVER_UPDATES
        )
        self._carried = self._carried + 1 if is_in_doubt else 0
        reading, was_open, self.reading, self.is_open = self.reading, self.is_open, None, False
        is_glance = known.updates >= self._glance_at and not was_open
        held = [each for each in parameters_of(optimizer) if each.requires_grad] if was_open or is_in_doubt else []
        if is_glance:
            self._glance_at = known.updates + self._glances_apart
            from_the_end = (each for group in optimizer.param_groups[::-1] for each in reversed(group["params"]))
            held = held or list(islice((each for each in from_the_end if each.grad is not None), _GLANCED_WEIGHTS))
        if (weight := to_follow(held)) is not None:
            name = joined(names.weights[id(weight)].parts) if id(weight) in names.weights else "one of the weights"
            self.followed = FollowedGradient(weight, name)
            self._glanced = self.followed.at_update if is_glance else self._glanced
        if was_open:
            self._suspects.look(held, names.weights, names.optimized, names.called)
            self._finish_look(emit, reading, known.updates)
        if self._suspects.glance(is_stale) or was_open:
            untrained = Untrained(self.number, *self._suspects.named(names.weights, names.called), self._made_at)
            if untrained != self._untrained and names.weights:
                emit.note(untrained)
                self._untrained = untrained
        self._follow_up()

    def _finish_look(self, emit: Emitter, reading: Reading | None, updates: int) -> None:
        self.wants_extra = False
        if reading is not None and self._reads_norms:
            emit.note(look := reading.finish())
            self._awaited = self._awaited or look
        if updates >= self.scheduled:
            (before, then), now = self._planned_at, perf_counter()
            read = reading.tensors_read() if reading else []
            update_seconds = max((now - then) / (updates - before), 1e-9)
            self.scheduled = next_look(updates, update_seconds, len(read), paid_after(read))
            self._glances_apart = math.ceil(_SECONDS_APART / update_seconds)
            self._glance_at = updates + self._glances_apart
            self._planned_at = updates, now

    def _follow_up(self) -> None:
        """A few samples can't tell gradients that are always zero from those that mostly are."""
        if self._awaited is not None and self._awaited.is_ready():
            self._zero_looks = (self._zero_looks + 1) * self._awaited.has_only_zero_gradients
            self._awaited = None
        if self._glanced is not None and is_ready(self._glanced):
            is_zero, self._glanced = value_of(self._glanced) == 0, None
            self.wants_extra, self._was_zero = self.wants_extra or (is_zero and not self._was_zero), is_zero
        self.wants_extra = self.wants_extra or 0 < self._zero_looks <= thresholds.NOT_LEARNING_MIN_STEPS
