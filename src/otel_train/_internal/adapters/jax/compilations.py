"""The time that JAX takes to trace, lower and compile, and why a jitted function was compiled again."""

from __future__ import annotations

import weakref
from time import perf_counter
from typing import Any

import jax

from otel_train._internal.runtime import local
from otel_train._internal.util.diagnostics import printable

_EVENTS, _COMPILED = "/jax/core/compile/", "/jax/core/compile/backend_compile_duration"
_MAX_FUNCTIONS = 1024


class Compilations:
    def __init__(self) -> None:
        self.on = True
        self.latest = 0.0  # when the latest one ended
        self._arguments: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()  # their types
        self._by_code: dict[object, tuple[weakref.ref[Any], list[str]]] = {}  # the latest function that had it

    def heard(self, event: str, duration_secs: float, **_: str | int) -> None:
        """For `jax.monitoring`."""
        if self.on and event.startswith(_EVENTS):
            now = perf_counter()
            local.thread.emit.compilation(now - duration_secs, now, None)
            self.latest = now if event == _COMPILED else self.latest

    def compiled(self, owner: Any, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """JAX gives its own reasons only to a log that the script would see, so the arguments are compared here.

        `owner` lives as long as the jitted function does.
        """
        function = getattr(jitted, "__wrapped__", None)
        code = getattr(getattr(function, "func", function), "__code__", None)  # of a partial too
        types, reason = list(map(_type_of, jax.tree_util.tree_leaves((args, kwargs)))), None
        if (earlier := self._arguments.get(owner)) is not None:
            reason = _difference(earlier, types) or "a static argument, or an array's sharding or weak type, changed"
        elif (twin := self._by_code.get(code)) and twin[0]() is None and twin[1] == types:
            reason = "it was jitted afresh"
        self._arguments[owner] = types
        if code is not None and (code in self._by_code or len(self._by_code) < _MAX_FUNCTIONS):
            self._by_code[code] = weakref.ref(owner), types
        if reason is not None:
            local.thread.emit.recompiled(printable(f"{code.co_name if code else 'a function'}: {reason}", 200))


def _type_of(leaf: Any) -> str:
    is_array = type(leaf).__module__.startswith(("jax", "numpy")) and hasattr(type(leaf), "shape")
    return f"{leaf.dtype}{list(leaf.shape)}" if is_array else type(leaf).__name__


def _difference(earlier: list[str], now: list[str]) -> str | None:
    if len(earlier) != len(now):
        return f"its arguments held {len(earlier)} values, and now hold {len(now)}"
    changed = (f"an argument was {old}, and is now {new}" for old, new in zip(earlier, now, strict=True) if old != new)
    return next(changed, None)
