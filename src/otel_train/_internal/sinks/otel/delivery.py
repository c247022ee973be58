"""Flushes providers off the training thread, and bounds every wait for them.

The SDK's own timeouts don't hold against a dead or hung collector, so each provider is flushed and shut down
on a daemon thread that can be left behind.
"""

from __future__ import annotations

import atexit
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from otel_train._internal.compat import patches
from otel_train._internal.compat.greenlets import HandedExports, use_connections_once
from otel_train._internal.compat.sdk import Retries, exports_synchronously, wants_shutdown
from otel_train._internal.util import background, own_time
from otel_train._internal.util.diagnostics import warn_once

_POLL_SECONDS = 0.005
_MAX_UNSENT = 10_000


class _Flusher:
    def __init__(self, provider: Any) -> None:
        self.provider = provider
        self.synchronous = exports_synchronously(provider)
        self.unsent: deque[Callable[[], None]] = deque()
        self.earlier: list[Any] = []  # providers of finished runs, to be shut down after this one
        self._asked = self._done = 0
        self._closing = self._leaving = False
        self._wake = background.Event()
        self._retries = Retries(provider)
        self._handed = HandedExports(provider, self._wake.set)
        use_connections_once(provider)
        if wants_shutdown(provider):
            atexit.unregister(provider.shutdown)  # done here instead, against our deadline
        # Started now: from Python 3.12, no thread can be started at exit.
        background.start(self._serve, "otel-train-flush")

    @property
    def busy(self) -> bool:
        return self._done < self._asked

    def send(self, export: Callable[[], None]) -> None:
        if len(self.unsent) >= _MAX_UNSENT:
            warn_once("spans or events are dropped, since their exporter is too slow; give it a batch processor")
            return
        self.unsent.append(export)
        self._wake.set()

    def ask(self, closing: bool) -> None:
        if self._closing:
            return
        if closing:
            self._closing = True
            self._retries.hurry()
        self._asked += 1
        self._wake.set()

    def leave(self) -> None:
        """End the thread after the flushes that were asked for."""
        self._leaving = True
        self._wake.set()

    def _serve(self) -> None:
        leaving = False
        while not leaving and self._wake.wait():
            self._wake.clear()
            leaving, asked, closing = self._leaving, self._asked, self._closing
            with own_time.counted():
                self._handed.run_due(_quietly)
                while self.unsent:
                    _quietly(self.unsent[0])
                    self.unsent.popleft()
                if self._done < asked:
                    _quietly(self.provider.force_flush)
                    # Under gevent, `shutdown` waits for greenlets that cannot run, or prints errors as threads end.
                    if closing and not background.gevent_has_patched("threading"):
                        for provider in filter(wants_shutdown, [self.provider, *self.earlier]):
                            _quietly(provider.shutdown)
            self._done = asked
        self._handed.end()


class Delivery:
    def __init__(self) -> None:
        self._flushers: dict[int, _Flusher] = {}
        self._leaving: list[_Flusher] = []

    @property
    def busy(self) -> list[_Flusher]:
        return [flusher for flusher in (*self._flushers.values(), *self._leaving) if flusher.busy]

    def adopt(self, providers: Iterable[Any]) -> None:
        """Use these providers for the next run. A sweep may give each run its own, so the others' threads end."""
        wanted = {id(each): each for each in providers if hasattr(each, "force_flush")}
        if not wanted:
            return
        before = self._flushers
        if not before:
            patches.SDK_EXIT.on_undo(self._release)
        self._flushers = {key: before.get(key) or _Flusher(each) for key, each in wanted.items()}
        earlier = [each for flusher in before.values() for each in (flusher.provider, *flusher.earlier)]
        for flusher in before.values():
            flusher.earlier = []
        keeper = next(iter(self._flushers.values()))
        keeper.earlier = [each for each in earlier if id(each) not in wanted and wants_shutdown(each)]
        unwanted = [flusher for key, flusher in before.items() if key not in wanted]
        for flusher in unwanted:
            flusher.leave()
        self._leaving = [flusher for flusher in self._leaving + unwanted if flusher.busy]

    def send(self, provider: Any, export: Callable[[], None]) -> None:
        """End a span or emit an event: on the provider's thread, if that would wait for its exporter."""
        flusher = self._flushers.get(id(provider))
        if flusher is not None and flusher.synchronous:
            flusher.send(export)
        else:
            export()

    def flush(self, closing: bool = False) -> None:
        for flusher in self._flushers.values():
            flusher.ask(closing)

    def wait(self, seconds: float, give_up: Callable[[], bool]) -> bool:
        """Whether every flush ended in time."""
        deadline = time.monotonic() + seconds
        while busy := self.busy:
            # Spans that we still hold may be for another exporter, so a failing collector is no reason to drop them.
            if time.monotonic() >= deadline or (give_up() and not any(flusher.unsent for flusher in busy)):
                return False
            background.sleep(_POLL_SECONDS)
        return True

    def _release(self) -> None:
        """End our threads, and have the SDK shut its providers down at exit again."""
        while self._flushers:
            flusher = self._flushers.popitem()[1]
            flusher.leave()
            for provider in filter(wants_shutdown, [flusher.provider, *flusher.earlier]):
                atexit.register(provider.shutdown)


def _quietly(action: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # the exporters have logged the cause
        action()
