"""Which of one optimizer's updates are looked at, and all that is noted at those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from time import perf_counter
from typing import Any, NamedTuple

from otel_train._internal.adapters.torch.learning.clearing import FollowedGradient, to_follow
from otel_train._internal.adapters.torch.learning.names import Weight, blocks_of, joined
from otel_train._internal.adapters.torch.learning.norms import Member, Reading
from otel_train._internal.adapters.torch.learning.untrained import Suspects
from otel_train._internal.adapters.torch.optim.registry import OptimizerInfo, parameters_of
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.learning.notes import Gradient, Look, Untrained
from otel_train._internal.core.pending import Value
from otel_train._internal.schema import thresholds

_LOOKS_IN_A_DOUBLING = 4
_EARLY_UPDATES, _LATER_STRIDE = 128, 512  # a look costs what 20 steps of the other hooks do
_SECONDS_APART = 20.0
_COST_SHARE = 0.0005  # of the time, once a run is long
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


def next_look(updates: int, update_seconds: float, look_seconds: float) -> int:
    """At a multiple of a power of two, so that ranks whose clocks differ still have most looks in common."""
    period = max(_SECONDS_APART, look_seconds / _COST_SHARE)
    by_count = (
        updates / _LOOKS_IN_A_DOUBLING
        if updates < _EARLY_UPDATES
        else max(updates / _LOOKS_IN_A_DOUBLING, _LATER_STRIDE)
    )
    most = min(by_count, period / max(update_seconds, 1e-9))
    stride = 1 << max(0, int(most).bit_length() - 1)
    return (updates // stride + 1) * stride


class UpdateWatch:
    def __init__(self, number: int, reads_norms: bool, made_at: str | None) -> None:
        self.number, self._reads_norms, self._made_at = number, reads_norms, made_at
        self.scheduled = 1  # the update of the next look
        self.wants_extra = False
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

    @property
    def needs_each_update(self) -> bool:
        return bool(self.followed or self._awaited or self._suspects)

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
        held = [each for each in parameters_of(optimizer) if each.requires_grad] if was_open or is_in_doubt else []
        if (weight := to_follow(held)) is not None:
            name = joined(names.weights[id(weight)].parts) if id(weight) in names.weights else "one of the weights"
            self.followed = FollowedGradient(weight, name)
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
            self.scheduled = next_look(updates, (now - then) / (updates - before), reading.seconds() if reading else 0)
            self._planned_at = updates, now

    def _follow_up(self) -> None:
        """A few samples can't tell gradients that are always zero from those that mostly are."""
        if self._awaited is not None and self._awaited.is_ready():
            self._zero_looks = (self._zero_looks + 1) * self._awaited.has_only_zero_gradients
            self._awaited = None
        self.wants_extra = self.wants_extra or 0 < self._zero_looks <= thresholds.NOT_LEARNING_MIN_STEPS
