"""Numbers that are not known yet, such as a loss that the device is still computing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

PARTS_AT_ONCE = 64
_MAX_PARTS = 8192


class Pending:
    """Filled in by whoever made it. `value` stays None if the number can't be had."""

    ready = False
    value: float | None = None

    def poll(self) -> bool:
        return self.ready


Value: TypeAlias = float | Pending


class Numbers(Pending):
    """Several that arrive together. `values` stays None if they can't be had."""

    values: list[float] | None = None


def is_ready(reading: Value | None) -> bool:
    return not isinstance(reading, Pending) or reading.poll()


def value_of(reading: Value | None) -> float | None:
    if isinstance(reading, Pending):
        return reading.value if reading.poll() else None
    return reading


class _Derived(Pending):
    def __init__(self, parts: list[Value]) -> None:
        self.parts = parts

    def combine(self, values: list[float]) -> float | None:
        raise NotImplementedError

    def poll(self) -> bool:
        if not self.ready and all(map(is_ready, self.parts)):
            known = [value for value in map(value_of, self.parts) if value is not None]
            self.value = self.combine(known) if len(known) == len(self.parts) else None
            self.ready = True
        return self.ready

    def fewer_parts(self) -> list[Value]:
        """Merge the oldest parts: a loop that never updates its weights would grow the list without bound."""
        parts = self.parts
        if len(parts) % PARTS_AT_ONCE:
            return parts
        # Not the latest: in some frameworks, checking an array waits for it.
        arrived = list(itertools.takewhile(is_ready, parts[: -PARTS_AT_ONCE // 2]))
        if len(parts) - len(arrived) >= _MAX_PARTS:
            return [UNKNOWN]
        oldest = value_of(type(self)(arrived)) if arrived else None
        return [UNKNOWN if oldest is None else oldest] * bool(arrived) + parts[len(arrived) :]


class _Sum(_Derived):
    def combine(self, values: list[float]) -> float:
        return sum(values)


class _Quotient(_Derived):
    def combine(self, values: list[float]) -> float | None:
        return values[0] / values[1] if values[1] else None


class _Replacement(_Derived):
    def combine(self, values: list[float]) -> float:
        return next((value for value in values if not math.isfinite(value)), values[-1])


UNKNOWN = Pending()
UNKNOWN.ready = True


def add(total: Value | None, part: Value | None) -> Value | None:
    """The sum. None counts as 0, and UNKNOWN makes the result unknown."""
    if total is None:
        return part
    if part is None:
        return total
    if total is UNKNOWN or part is UNKNOWN:
        return UNKNOWN
    if isinstance(total, Pending) or isinstance(part, Pending):
        return _Sum([*total.fewer_parts(), part] if isinstance(total, _Sum) else [total, part])
    return total + part


def replace_unless_nonfinite(earlier: Value | None, later: Value) -> Value:
    if earlier is None or earlier is UNKNOWN:
        return later
    if isinstance(earlier, Pending) or isinstance(later, Pending):
        return _Replacement([*earlier.fewer_parts(), later] if isinstance(earlier, _Replacement) else [earlier, later])
    return later if math.isfinite(earlier) else earlier


def divide(dividend: Value, divisor: Value) -> Value:
    return _Quotient([dividend, divisor])


def substituted(value: Value, replace: Callable[[Pending], Value]) -> Value:
    """The same arithmetic, on other readings."""
    if isinstance(value, _Derived):
        return type(value)([substituted(part, replace) for part in value.parts])
    return replace(value) if isinstance(value, Pending) else value
