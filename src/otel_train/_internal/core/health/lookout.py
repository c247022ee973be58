"""A glance at the newest facts, to say whether they can wait for the next report.

The core does its work at a fraction of the cost on a few seconds of steps as on half a second's. Facts can wait if they
show a plain loop that is moving, with losses that are finite and no spike. Anything else is taken at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.health.spikes import SpikeDetector
from otel_train._internal.core.steps.steady import STEADY_FACTS

_kind = itemgetter(0)
_PLAIN_FACTS = STEADY_FACTS | {Emitter.note}


class Lookout:
    def __init__(self, spikes: SpikeDetector, earlier_losses: list[float]) -> None:
        """`earlier_losses`: of steps that the core has seen, and has yet to give to the detector."""
        self._spikes = spikes.copy()  # it runs ahead of the core's own
        self._unseen = earlier_losses
        self.facts_seen = 0

    def can_wait(self, new: Sequence[Fact]) -> bool:
        self.facts_seen += len(new)
        kinds = list(map(_kind, new))
        losses, self._unseen = self._unseen + [fact[3] for fact in new if fact[0] is Emitter.backward], []
        is_plain = _PLAIN_FACTS.issuperset(kinds) and set(map(type, losses)) == {float} and Emitter.update in kinds
        # With more backward passes than updates, a step's loss is a sum that only the core can make.
        is_plain = is_plain and abs(kinds.count(Emitter.backward) - kinds.count(Emitter.update)) <= 1
        return is_plain and math.isfinite(sum(losses)) and self._spikes.take_calm(losses) == len(losses)
