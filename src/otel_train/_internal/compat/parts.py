"""Finds the processors, readers and exporters inside a provider. The SDK has no public way to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_MAX_DEPTH = 6


def parts_of(provider: Any) -> list[Any]:
    return list(_parts(provider, set(), _MAX_DEPTH))


def _parts(whole: Any, seen: set[int], depth: int) -> Iterator[Any]:
    if id(whole) in seen or not depth:
        return
    seen.add(id(whole))
    if isinstance(whole, list | tuple):
        inner = list(whole[:64])
    elif type(whole).__module__.startswith("opentelemetry.") and hasattr(whole, "__dict__"):
        yield whole
        inner = list(vars(whole).values())
    else:
        return
    for each in inner:
        yield from _parts(each, seen, depth - 1)
