"""Reads what the script's objects have stored, without running any of its code.

A batch's `__getitem__` may draw random numbers, a property may load a file, and even `isinstance` asks a proxy for
its `__class__`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import MappingProxyType, MemberDescriptorType
from typing import Any

_MAX_NESTING = 3


def attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. Not to be changed."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found = object.__getattribute__(value, "__dict__")
    kind: Any = type(value)
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found = {**found, name: slot.__get__(value)}
    return found


def table(value: Any, depth: int = 0) -> dict[Any, Any] | None:
    """The dict behind a mapping, or a dataclass's fields. Read it with `dict`'s own methods: it may be a subclass."""
    kind = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, Mapping):
        tables = [table(each, depth + 1) or {} for each in _mappings_in(value)] if depth < _MAX_NESTING else []
        if issubclass(kind, ChainMap):
            return {key: item for each in reversed(tables) for key, item in dict.items(each)}
        filled = [each for each in tables if dict.__len__(each)]
        return filled[0] if len(filled) == 1 else {}
    if (names := getattr(kind, "__dataclass_fields__", None)) is not None:
        held = attributes(value)
        return {name: held[name] for name in names if name in held}
    return None


def sequence(value: Any) -> Iterator[Any] | None:
    """The items of a list or a tuple."""
    kind = type(value)
    return (
        tuple.__iter__(value) if issubclass(kind, tuple) else list.__iter__(value) if issubclass(kind, list) else None
    )


def _mappings_in(mapping: object) -> list[Any]:
    if type(mapping) is MappingProxyType:
        return gc.get_referents(mapping)
    held = attributes(mapping)
    parts = held["maps"] if issubclass(type(mapping), ChainMap) else held.values()
    return [each for each in parts if issubclass(type(each), Mapping)]


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [(name, slot) for names in slotted for name, slot in names.items() if type(slot) is MemberDescriptorType]
