"""Takes steady steps in blocks, with no object made for any one of them.

A step is steady if its facts are those of the step before, apart from times and values, and nothing about it is in
doubt: one batch, one model call, one backward pass and one update. So there is nothing to infer, and the step before
shows how it counts. Any other step, a slow one or a spike too, goes through `Steps` fact by fact. So does the step
after each block, which leaves the state as it would be with no blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress, count
from operator import add, is_not, itemgetter, le, sub
from typing import Any, TypeAlias

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.intervals import Block, Step
from otel_train._internal.core.plan.counters import Plans
from otel_train._internal.core.steps.numbering import Steps
from otel_train._internal.core.steps.tally import Tally

_FED = [Emitter.fetch, Emitter.forward, Emitter.backward, Emitter.update]
_OPTIONAL = Emitter.gradient_norm, Emitter.counter_move, Emitter.peer_wait
STEADY_FACTS = frozenset([*_FED, *_OPTIONAL])
_MOST_FACTS_IN_STEP, _MOST_FACTS = 12, 1024
_FEWEST_STEPS = 3
_LONGEST_REST = 64  # updates between two tries, in a loop that is never steady
_first, _call = itemgetter(0), itemgetter(3)
_Columns: TypeAlias = list[tuple[Any, ...]]  # the arguments of one fact, each over all the steps


class SteadySteps:
    def __init__(self, steps: Steps, tally: Tally, plans: Plans) -> None:
        self._steps, self._tally, self._plans = steps, tally, plans
        self._rest = self._resting = 0

    def take(self, batch: Sequence[Fact], at: int) -> int:
        """Take the steady steps that begin at this place. Gives the place of the first fact that is left."""
        if self._resting:
            self._resting -= 1
            return at
        if len(batch) - at <= _FEWEST_STEPS * len(_FED) or not self._steps.is_between_steps():
            return at
        facts = batch[at : at + _MOST_FACTS]
        kinds = _repeated_kinds(facts)
        taken = self._take(facts, kinds) * len(kinds) if kinds else 0
        self._resting = self._rest = 0 if taken else min(2 * self._rest + 1, _LONGEST_REST)
        return at + taken

    def _take(self, facts: Sequence[Fact], kinds: list[object]) -> int:
        size = len(kinds)
        steps = _repeating(list(map(_first, facts)), size) // size - 1
        calls = list(map(_call, facts[kinds.index(Emitter.forward) : steps * size : size]))
        if (steps := _repeating(calls, 1)) < _FEWEST_STEPS:
            return 0
        columns = [list(zip(*facts[place : steps * size : size], strict=True))[1:] for place in range(size)]
        of = dict(zip(kinds, columns, strict=True))
        optimizer = facts[(steps + 1) * size - 1][3]
        if not _are_all(of[Emitter.update][2], optimizer) or (like := self._steps.close_lone_update(optimizer)) is None:
            return 0
        waits = [each for kind, each in zip(kinds, columns, strict=True) if kind is Emitter.peer_wait]
        if not self._are_like(like, of) or (block := _block(like, of, waits)) is None:
            return 0
        if block.learning_rates and min(block.learning_rates) <= self._steps.vanished_rate:
            return 0
        before, taken = self._steps.count, self._tally.add_steady(like, block)
        if taken:
            self._steps.add_steady(block, taken, of[Emitter.fetch][2][0] if like.fetched else None)
        for starts, ends, _, places in waits:
            self._steps.peer_waits.add_up(starts[:taken], ends[:taken], places[0])
        moves = [each for kind, each in zip(kinds, columns, strict=True) if kind is Emitter.counter_move]
        for step in range(taken if moves else 0):
            for counters, positions in moves:
                self._plans.move(counters[step], positions[step], before + step, False)
        return taken

    def _are_like(self, like: Step, of: dict[object, _Columns]) -> bool:
        """Whether each step counts as the one before the block did."""
        _, _, calls, _, repeats = of[Emitter.forward]
        _, _, _, audits, repeated = of[Emitter.backward]
        call, data = calls[0], None
        if like.fetched != (Emitter.fetch in of):
            return False
        if like.fetched:
            _, _, passes, samples = of[Emitter.fetch]
            if not (_are_all(passes, data := passes[0]) and _are_all(samples, call.rows)):
                return False
        return (
            _are_all(audits, None)
            and not any(repeats + repeated)
            and self._steps.would_count_as(like, call, data)
            and self._tally.would_count_as(like, call, has_norms=Emitter.gradient_norm in of)
        )


def _repeating(items: list[Any], period: int) -> int:
    """For how long the list repeats its first few items."""
    if (later := items[period:]) == items[:-period]:
        return len(items)
    return next(compress(count(period), map(is_not, later, items)))


def _repeated_kinds(facts: Sequence[Fact]) -> list[object]:
    """Those of the first step, in order. Empty if a steady step can't have them."""
    kinds = list(map(_first, facts[:_MOST_FACTS_IN_STEP]))
    kinds = kinds[: kinds.index(Emitter.update) + 1] if Emitter.update in kinds else []
    needed = [kind for kind in kinds if kind not in _OPTIONAL]
    return kinds if needed in (_FED, _FED[1:]) and kinds.count(Emitter.gradient_norm) < 2 else []


def _block(like: Step, of: dict[object, _Columns], waits: list[_Columns]) -> Block | None:
    """None if a value is not finite or is still on a device, or if the phases overlap."""
    forward_starts, forward_ends, _, tokens, _ = of[Emitter.forward]
    backward_starts, backward_ends, losses, _, _ = of[Emitter.backward]
    update_starts, ends, _, _, all_rates = of[Emitter.update]
    rates = tuple(map(_first, all_rates)) if all(all_rates) else (None,)
    norms = of[Emitter.gradient_norm][0] if Emitter.gradient_norm in of else ()
    tokens = () if like.tokens is None and _are_all(tokens, None) else tokens
    numbers = losses + rates + norms + tokens
    if not (set(map(type, numbers)) <= {float, int} and math.isfinite(sum(numbers)) and all(rates + tokens)):
        return None
    seconds = {
        "forward": list(map(sub, forward_ends, forward_starts)),
        "backward": list(map(sub, backward_ends, backward_starts)),
        "optimizer": list(map(sub, ends, update_starts)),
    }
    starts, earlier_ends = forward_starts, (like.end, *ends)
    if like.fetched:
        starts, fetch_ends, _, _ = of[Emitter.fetch]
        seconds["data"] = list(map(sub, fetch_ends, starts))
    if not all(map(le, backward_ends + earlier_ends, update_starts + starts)) or (like.tokens is None and tokens):
        return None
    by_phase: dict[str, list[float]] = {}
    for wait_starts, wait_ends, phases, places in waits:
        is_alike = _are_all(phases, phase := phases[0]) and _are_all(places, places[0])
        if phase not in seconds or not is_alike or like.peer_waits is None:
            return None
        waited = map(sub, wait_ends, wait_starts)
        by_phase[phase] = list(map(add, by_phase[phase], waited) if phase in by_phase else waited)
    durations = list(map(sub, ends, earlier_ends))
    shown_rates = () if like.learning_rate is None else rates
    peer_waits = None if like.peer_waits is None else by_phase
    return Block(ends, durations, seconds, peer_waits, list(losses), tokens, shown_rates, norms)


def _are_all(column: tuple[Any, ...], value: object) -> bool:
    return column.count(value) == len(column)
