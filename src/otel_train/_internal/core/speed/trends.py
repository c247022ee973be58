"""Whether the steps have become slower and stayed so, and whether compilation goes on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from otel_train._internal.schema import thresholds

_PARTS = 6  # that each side of a change is cut into, so that a hiccup spoils only one
_FEWEST_WINDOWS = 4
_STEPS_AND_SECONDS = attrgetter("steps"), attrgetter("seconds")
_CLEARLY = 1.12  # times the usual step


class Pace(NamedTuple):
    """Of one window of steps."""

    until: int
    steps: int
    seconds: float
    cpu_wait: float
    compiling: float


class Amounts(NamedTuple):
    """The run's totals at one moment. 0 where unknown."""

    steps: float
    flops: float
    tokens: float
    samples: float


class Span(NamedTuple):
    """The steps after the first count, up to the second."""

    since: int
    until: int
    step_seconds: float


class Slowdown(NamedTuple):
    first: int  # the count of the first slow step
    before: Span
    after: Span
    is_gradual: bool
    more_work: float  # in a step, after over before

    @property
    def gain(self) -> float:
        return 1 - self.before.step_seconds * self.more_work / self.after.step_seconds


def is_long_enough(paces: Sequence[Pace]) -> bool:
    steps, seconds = (sum(map(column, paces)) for column in _STEPS_AND_SECONDS)
    return steps >= 2 * thresholds.SLOWDOWN_MIN_STEPS and seconds >= thresholds.SLOWDOWN_MIN_SECONDS


def slowdown(paces: Sequence[Pace], amounts: Sequence[Amounts]) -> Slowdown | None:
    """Steps that do more work are not slower for that. A wait for a CPU has a check of its own."""
    if not is_long_enough(paces) or (found := _slowdown(paces, amounts)) is None:
        return None
    own = [each._replace(seconds=max(each.seconds - each.cpu_wait, 1e-9)) for each in paces]
    return found if _slowdown(own, amounts) else None


def _slowdown(paces: Sequence[Pace], amounts: Sequence[Amounts]) -> Slowdown | None:
    cut = sharpest_rise(*(map(column, paces) for column in _STEPS_AND_SECONDS))
    if cut is None or not _are_long_enough(paces[:cut], paces[cut:]):
        return None
    earlier, later = _parts(paces[:cut]), _parts(paces[cut:])
    before, after = (median(each.step_seconds for each in parts) for parts in (earlier, later))
    slow_before = sum(each.step_seconds > (before + after) / 2 for each in earlier)
    if min(each.step_seconds for each in later) < _CLEARLY * before or slow_before > 1:
        return None
    first, last = earlier[0], later[-1]
    rising = sum(one.step_seconds < other.step_seconds for one, other in pairwise(earlier + later))
    jump, in_all = later[0].step_seconds - earlier[-1].step_seconds, last.step_seconds - first.step_seconds
    if is_gradual := jump < in_all / 2 and rising >= len(earlier + later) - 3:
        usual = min(first.step_seconds, before)
        began = next(each.since for each in earlier + later if each.step_seconds >= _CLEARLY * usual)
    else:
        began = later[0].since
        first, last = Span(first.since, began, before), Span(began, last.until, after)
    found = Slowdown(began + 1, first, last, is_gradual, _more_work(amounts, first, last))
    return found if found.gain >= thresholds.SLOWDOWN_SHARE else None


def sharpest_rise(window_steps: Iterable[float], window_seconds: Iterable[float]) -> int | None:
    """The cut that leaves the least variance on its two sides, if the later side is clearly slower."""
    steps, seconds = list(accumulate(window_steps)), list(accumulate(window_seconds))
    if len(steps) < 2 * _FEWEST_WINDOWS:
        return None
    all_steps, all_seconds, sides = steps[-1], seconds[-1], slice(_FEWEST_WINDOWS - 1, -_FEWEST_WINDOWS)
    evidence = [
        (all_seconds * count / all_steps - took) / (count * (all_steps - count)) ** 0.5
        for count, took in zip(steps[sides], seconds[sides], strict=True)
    ]
    cut = evidence.index(max(evidence)) + _FEWEST_WINDOWS
    count, took = steps[cut - 1], seconds[cut - 1]
    return cut if (all_seconds - took) / (all_steps - count) > _CLEARLY * took / count else None


def _are_long_enough(before: Sequence[Pace], after: Sequence[Pace]) -> bool:
    """A run's first steps may be quick while a loader's queue is full, and its last may be a passing trouble."""
    steps = [sum(each.steps for each in side) for side in (before, after)]
    seconds = [sum(each.seconds for each in side) for side in (before, after)]
    is_settled = steps[0] >= thresholds.SLOWDOWN_RUN_SHARE / 2 * sum(steps) or seconds[0] >= 60
    least = min(thresholds.SLOWDOWN_RUN_SHARE * sum(seconds), thresholds.RECENT_MINUTES * 60)
    has_stayed = seconds[1] >= max(thresholds.SLOWDOWN_MIN_SECONDS, least)
    return is_settled and has_stayed and min(steps) >= thresholds.SLOWDOWN_MIN_STEPS


def _parts(paces: Sequence[Pace]) -> list[Span]:
    """Of about equally many steps."""
    whole = _whole(paces)
    parts: list[list[Pace]] = [[] for _ in range(_PARTS)]
    for each in paces:
        place = (each.until - each.steps - whole.since) * _PARTS // max(1, whole.until - whole.since)
        parts[min(max(place, 0), _PARTS - 1)].append(each)
    return [_whole(part) for part in parts if part]


def _whole(paces: Sequence[Pace]) -> Span:
    seconds = sum(each.seconds for each in paces) / sum(each.steps for each in paces)
    return Span(paces[0].until - paces[0].steps, paces[-1].until, max(seconds, 1e-9))


def _more_work(amounts: Sequence[Amounts], before: Span, after: Span) -> float:
    def in_a_step(span: Span) -> list[float]:
        first = next((each for each in amounts if each.steps >= span.since), Amounts(0, 0, 0, 0))
        last = next((each for each in reversed(amounts) if each.steps <= span.until), first)
        if last.steps <= first.steps:  # it lies between two of them
            first = next((each for each in reversed(amounts) if each.steps <= span.since), Amounts(0, 0, 0, 0))
            last = next((each for each in amounts if each.steps >= span.until), last)
        return [(late - early) / max(1, last.steps - first.steps) for early, late in zip(first, last, strict=True)][1:]

    ratios = [late / early for early, late in zip(in_a_step(before), in_a_step(after), strict=True) if early > 0]
    return max([1.0, *ratios])


def compiling_share(paces: Sequence[Pace]) -> float | None:
    """Of the later half of the steps, if it is large and has not died away: a few shapes are each compiled once."""
    if not any(map(attrgetter("compiling"), paces)):
        return None
    later = [each for each in paces if each.until > (paces[0].until - paces[0].steps + paces[-1].until) / 2]
    compiled = [each.until for each in later if each.compiling > 0]
    if len(compiled) < thresholds.COMPILE_BOUND_MIN_WINDOWS or compiled[-1] < (later[0].until + later[-1].until) / 2:
        return None
    share = sum(each.compiling for each in later) / max(sum(each.seconds for each in later), 1e-9)
    return min(share, 1.0) if share > thresholds.COMPILE_BOUND_SHARE else None
