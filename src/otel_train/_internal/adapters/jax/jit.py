"""Calls of jitted functions, as steps, parts of steps or evaluations."""

from __future__ import annotations

import functools
import types
from time import perf_counter
from typing import Any

import jax

from otel_train._internal import readers
from otel_train._internal.adapters.jax import signatures
from otel_train._internal.adapters.jax.compilations import Compilations
from otel_train._internal.adapters.jax.signatures import Signature
from otel_train._internal.adapters.jax.training import Training, Updater
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks import failures
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.plan import progress_bars
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import features
from otel_train._internal.util.diagnostics import fault

_MAX_SIGNATURES = 1024
_LIBRARIES = ("jax", "optax", "orbax", "chex")  # their own jitted helpers are not steps


class JitProbe(FrameworkProbe):
    name = "watching jax.jit"

    def install(self) -> None:
        if not features.is_available(features.JAX_STEPS):
            self.on = False
            return
        original, self.training = jax.jit, Training()
        self.compilations, runs.from_hooks.times_compilation = Compilations(), True
        jax.monitoring.register_event_duration_secs_listener(self.compilations.heard)
        self._undo.append(lambda: setattr(self.compilations, "on", False))  # older releases can't remove a listener

        @stands_for(original)
        def jit(*args: Any, **options: Any) -> Any:
            if not args and "fun" not in options:
                original(**options)  # raises where this release has no decorator factory
                return functools.partial(jit, **options)
            jitted = original(*args, **options)
            helper = str(getattr(jitted, "__module__", "")).partition(".")[0] in _LIBRARIES
            wanted = not helper or getattr(jitted, "__name__", None) == "apply_updates"
            return _Jitted(jitted, self) if self.on and wanted and hasattr(jitted, "_cache_size") else jitted

        self.replace(jax, "jit", jit)
        self._undo.append(progress_bars.watch_unless_watched())


class _Calls:
    """Caches the signatures of one jitted function. Its arguments are inspected only if its calls have differed."""

    def __init__(self, probe: JitProbe) -> None:
        self.probe = probe
        self.on = True
        self.updater = Updater()
        self._latest: Signature | None = None
        self._compiled = 0
        self._varied = self._ambiguous = False
        self._by_shapes: dict[Any, Signature] = {}

    def signature(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Signature:
        compiled, latest = jitted._cache_size(), self._latest
        new = compiled != self._compiled or self._ambiguous
        if latest is not None and compiled and not new and not self._varied:
            return latest
        leaves = jax.tree_util.tree_leaves((args, kwargs))
        key = tuple(leaf if isinstance(leaf, bool | str) else getattr(leaf, "shape", None) for leaf in leaves)
        if (known := self._by_shapes.get(key)) is not None and not new:
            return known
        found = signatures.describe(jitted, args, kwargs, result)
        self._ambiguous = self._ambiguous or (known is not None and not found.same_as(known))  # a static number
        self._varied = self._varied or (latest is not None and not found.same_as(latest))
        self._latest, self._compiled = found, compiled
        if len(self._by_shapes) < _MAX_SIGNATURES:
            self._by_shapes[key] = found
        return found


class _Jitted:
    """A proxy for the jitted function. Not wrapt's proxy, whose `__wrapped__` would hide the function's own."""

    __slots__ = ("__dict__", "__weakref__", "_otel_train")

    def __init__(self, jitted: Any, probe: JitProbe) -> None:
        self._otel_train = jitted, _Calls(probe)
        self.__dict__ = vars(jitted)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._otel_train[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._otel_train[0], name)

    def __repr__(self) -> str:
        return repr(self._otel_train[0])

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._otel_train[0].__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _: Any) -> Any:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        (jitted, calls), thread = self._otel_train, local.thread
        watched = calls.on and calls.probe.on and not thread.inside and not readers.is_inside_jit()
        start = perf_counter()
        try:
            if watched:
                thread.inside = "other"
            result = jitted(*args, **kwargs)
        except BaseException as error:
            failures.passing(error)
            raise
        finally:
            if watched:
                thread.inside = False
        if watched:
            try:
                if calls.probe.compilations.latest > start:
                    calls.probe.compilations.compiled(calls, jitted, args, kwargs)
                loss = calls.probe.training.called(
                    calls.signature(jitted, args, kwargs, result), calls.updater, result, start
                )
            except Exception as error:
                calls.on = False
                fault(f"watching the jitted {getattr(jitted, '__name__', 'function')}", error)
            else:
                if runs.current.raising and loss is not None:
                    runs.stop_if_nonfinite(loss)
        return result
