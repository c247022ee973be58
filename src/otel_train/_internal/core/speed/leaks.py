"""Whether memory grows steadily with the steps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from otel_train._internal.schema import thresholds

_FEWEST_READINGS = 7
_LATER_SHARE = 0.6  # of the steps: the allocator and the caches fill in the first ones
_SLOWEST, _SLOWEST_AT_LAST, _FASTEST = 0.4, 0.75, 2.5  # times the rate, in each third


class Usage(NamedTuple):
    """Bytes, after so many steps. 0 where unknown."""

    steps: int
    process: int  # without the pages of files
    mapped: int  # its address space
    loader: int
    device: int


class Leak(NamedTuple):
    where: str  # a field of `Usage`
    rate: float  # bytes a step
    since: int  # the count of steps from which it was judged
    grown: int


def is_long_enough(readings: Sequence[Usage]) -> bool:
    return len(readings) >= _FEWEST_READINGS and readings[-1].steps - readings[0].steps >= thresholds.LEAK_MIN_STEPS


def leaks(readings: Sequence[Usage]) -> list[Leak]:
    """The device's comes first."""
    if not is_long_enough(readings):
        return []
    later = next(at for at, each in enumerate(readings) if each.steps >= (1 - _LATER_SHARE) * readings[-1].steps)
    starts = dict.fromkeys(min(each, len(readings) - _FEWEST_READINGS) for each in (later, len(readings)))
    found = ([_leak(readings, start, where) for start in starts] for where in ("device", "process", "loader"))
    return [leak for tried in found if (leak := next(filter(None, tried), None))]


def _leak(readings: Sequence[Usage], start: int, where: str) -> Leak | None:
    points, first, last = [(each.steps, getattr(each, where)) for each in readings], readings[start], readings[-1]
    judged, steps = points[start:], last.steps - first.steps
    grown = judged[-1][1] - judged[0][1]
    # What is freed at the end of each epoch, or by the garbage collector, comes back to its earlier peak.
    is_new = judged[-1][1] - max(held for _, held in points[: start + 1]) >= grown / 2
    least = max(thresholds.LEAK_MIN_BYTES, thresholds.LEAK_SHARE * judged[0][1])
    if not (is_new and judged[0][1] and grown >= least and steps >= thresholds.LEAK_MIN_STEPS):
        return None
    if where == "process" and last.mapped - first.mapped < grown / 2:  # a buffer of a fixed size is being filled
        return None
    thirds = pairwise(judged[(len(judged) - 1) * part // 3] for part in range(4))
    rates = [(late[1] - early[1]) / max(1, late[0] - early[0]) * steps / grown for early, late in thirds]
    is_steady = min(rates) >= _SLOWEST and max(rates) <= _FASTEST and rates[-1] >= _SLOWEST_AT_LAST
    return Leak(where, grown / steps, first.steps, grown) if is_steady else None
