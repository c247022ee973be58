"""Follows tqdm's bars, even disabled ones. A bar over the steps or the epochs tells how long the run will be."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core import facts
from otel_train._internal.hooks import failures
from otel_train._internal.hooks.installed import installed
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import local, runs


def watch_unless_watched() -> Callable[[], None]:
    """Follows the bars unless the PyTorch hooks already do. Returns the function that undoes it."""
    if ProgressBarProbe in installed.probes and installed.probes[ProgressBarProbe].on:
        return lambda: None
    probe = ProgressBarProbe(lambda function: function)
    register_post_import_hook(lambda module: probe.watch_tqdm(module) if probe.on else None, "tqdm.std")
    return probe.remove


class _Bar:
    def __init__(self, bar: Any, iterating: bool) -> None:
        total, self.position = getattr(bar, "total", None), _amount(getattr(bar, "n", None)) or 0
        over_loader = any(kind.__name__ == "DataLoader" for kind in type(getattr(bar, "iterable", None)).__mro__)
        self.progress = facts.LoopCounter("progress_bar", _amount(total), perf_counter(), iterating, over_loader)
        self.thread = local.thread
        self.report(self.thread.emit.counter_begin, self.position)

    def report(self, emit: Callable[[facts.LoopCounter, float], None], position: float) -> None:
        self.steps = self.thread.steps
        emit(self.progress, position)
        if self.thread.must_check_in and self.thread is local.thread:
            runs.check_in(self.thread)


class ProgressBarProbe(Probe):
    """A bar reports only its first move after each step, so a bar in a loop that doesn't train costs very little."""

    name = "watching progress bars"

    def __init__(self, uncompiled: Callable[[Any], Any]) -> None:
        """`uncompiled` is a decorator that stops the framework's compiler from tracing a function."""
        super().__init__()
        self._uncompiled = uncompiled
        installed.add(ProgressBarProbe, self)  # only one, since two would each report every bar
        self._bars: dict[int, _Bar] = {}  # by id, since bars compare by their line on the screen

    def install(self) -> None:
        """There is nothing to wrap until the script imports tqdm."""

    def watch_tqdm(self, module: ModuleType) -> None:
        kind, bars = module.tqdm, self._bars
        construct, iterate, advance, close = kind.__init__, kind.__iter__, kind.update, kind.close
        track, moved, forget = map(self._uncompiled, (self._track, self._moved, self._forget))
        passing = self._uncompiled(failures.passing)

        @stands_for(construct)
        def __init__(bar: Any, *args: Any, **kwargs: Any) -> None:
            try:
                construct(bar, *args, **kwargs)
            except BaseException as error:
                passing(error)
                raise
            if getattr(bar, "iterable", None) is None:
                track(bar, False)

        @stands_for(iterate)
        def __iter__(bar: Any) -> Iterator[Any]:
            seen = track(bar, True)
            try:
                if seen is None:
                    yield from iterate(bar)
                    return
                thread = seen.thread
                for position, item in enumerate(iterate(bar), int(seen.position) + 1):
                    yield item
                    if thread.steps != seen.steps:
                        moved(bar, seen, position)
            except BaseException as error:
                passing(error)
                raise
            finally:
                forget(id(bar))

        @stands_for(advance)
        def update(bar: Any, n: Any = 1) -> Any:
            try:
                result = advance(bar, n)
            except BaseException as error:
                passing(error)
                raise
            seen = bars.get(id(bar)) or (track(bar, False) if getattr(bar, "total", None) else None)
            if seen is not None and not seen.progress.iterating:
                # A disabled bar keeps no count.
                seen.position = (seen.position + (_amount(n) or 0) if bar.disable else _amount(bar.n)) or 0
                if seen.thread.steps != seen.steps:
                    moved(bar, seen, seen.position)
            return result

        @stands_for(close)
        def closing(bar: Any, *args: Any, **kwargs: Any) -> Any:
            forget(id(bar))
            return close(bar, *args, **kwargs)

        self.replace(kind, "__iter__", __iter__)
        for name, wrapper in ("__init__", __init__), ("update", update), ("close", closing):
            self.replace(kind, name, self._uncompiled(wrapper))

    def _track(self, bar: Any, iterating: bool) -> _Bar | None:
        if not self.on or local.thread.inside:
            return None
        try:
            self._forget(id(bar))
            seen = self._bars[id(bar)] = _Bar(bar, iterating)
            weakref.finalize(bar, self._forget, id(bar)).atexit = False
            return seen
        except Exception as error:
            self.fail(error)
            return None

    def _moved(self, bar: Any, seen: _Bar, position: float) -> None:
        if self.on:
            seen.progress.total = _amount(getattr(bar, "total", None))
            seen.report(seen.thread.emit.counter_move, position)

    def _forget(self, key: int) -> None:
        if (seen := self._bars.pop(key, None)) is not None:
            seen.thread.emit.counter_end(seen.progress)


def _amount(value: Any) -> float | None:
    """A positive number, or None. A tensor is not read, as that might wait for its device."""
    plain = isinstance(value, int | float) or (type(value).__module__ == "numpy" and value.shape == ())
    return float(value) if plain and 0 < value < 2**53 else None
