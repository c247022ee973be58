"""Makes export safe under gevent, where the SDK's threads may be greenlets, and real threads wait in a hub."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from otel_train._internal.compat import patches
from otel_train._internal.compat.sdk import parts_of
from otel_train._internal.util import background

_EXPORTING_METHODS = ("_export", "collect")  # of a batch processor, and of a periodic reader
_HTTP_EXPORTERS = "opentelemetry.exporter.otlp.proto.http."
_POLL_SECONDS = 0.05
_PARKING_SECONDS = 0.2


class HandedExports:
    """One provider's exports, which the SDK's workers hand to one real thread and then wait for.

    A greenlet that exported by itself would hold the SDK's lock until the script next yields. At exit it never does.
    A worker that is a real thread could send old metrics after the run's ending, and no shutdown follows to mend that.
    """

    def __init__(self, provider: Any, wake: Callable[[], None]) -> None:
        """`wake` makes the exporting thread call `run_due`."""
        self._wake = wake
        self._due: deque[Callable[[], object]] = deque()
        self._process: int | None = os.getpid()  # where that thread runs, until it ends
        self._scripts_thread = background.thread_id()
        self._exporting_thread: int | None = None
        if background.gevent_has_patched("threading"):
            for part in parts_of(provider):
                for name in _EXPORTING_METHODS:
                    if "_export_lock" in vars(part) and (method := getattr(type(part), name, None)):
                        export = functools.partial(self._export, method, weakref.ref(part))
                        patches.SDK_GREENLETS.replace(part, name, export)

    def run_due(self, run: Callable[[Callable[[], object]], None]) -> None:
        self._exporting_thread = background.thread_id()
        for _ in range(len(self._due)):  # only those, so that a flush gets its turn
            run(self._due[0])
            self._due.popleft()

    def end(self) -> None:
        """From now on, each caller does its own export."""
        self._process = None

    def _export(self, method: Callable[..., object], part: Callable[[], object], *given: Any, **named: Any) -> None:
        export = functools.partial(method, part(), *given, **named)
        if self._process == os.getpid() and self._in_a_worker():
            self._due.append(export)
            self._wake()
            while export in self._due and self._process == os.getpid():
                time.sleep(_POLL_SECONDS)  # gevent's, so the script goes on
            if export not in self._due:
                return
        export()

    def _in_a_worker(self) -> bool:
        if (thread := background.thread_id()) == self._scripts_thread:
            return sys.modules["gevent"].getcurrent().parent is not None
        return thread != self._exporting_thread


def use_connections_once(provider: Any) -> None:
    """Those of its OTLP/HTTP exporters. A socket of gevent's works only on the thread that opened it."""
    if not background.gevent_has_patched("socket"):
        return
    for part in parts_of(provider):
        if type(part).__module__.startswith(_HTTP_EXPORTERS) and hasattr(part, "export"):
            # Newer releases have a transport in place of the session.
            pool = getattr(getattr(part, "_client", None), "_transport", None) or getattr(part, "_session", None)
            if pool is not None:
                pool.close()
                export = functools.partial(_export_and_close, weakref.ref(part), pool)
                patches.SDK_GREENLETS.replace(part, "export", export)


def _export_and_close(exporter: Callable[[], Any], pool: Any, *given: Any, **named: Any) -> object:
    with contextlib.closing(pool):  # it opens a new connection when it is next used
        return type(exporter()).export(exporter(), *given, **named)


@functools.cache
def prepare_hubs() -> None:
    """Have gevent import what a hub needs, just before it replaces the locks.

    After that each real thread makes a hub when it first waits, and two that meet in such an import deadlock.
    """

    def load(_: object) -> None:
        with contextlib.suppress(Exception):  # a setting that is wrong fails again when the script needs it
            for setting in ("loop", "format_context"):
                getattr(sys.modules["gevent"].config, setting)

    register_post_import_hook(load, "gevent.thread")


class _HubParking:
    """Python ends a thread that wakes while it shuts down. If that thread is in gevent's hub, the process crashes."""

    def __del__(self) -> None:
        kind, here = sys.modules["gevent.hub"].Hub, background.thread_id()
        hubs = [each for each in gc.get_referrers(kind) if type(each) is kind and each.loop]
        awake = {hub for hub in hubs if hub.thread_ident != here}

        def park(hub: object) -> None:
            awake.discard(hub)
            background.Event().wait()

        for hub in list(awake):
            hub.loop.run_callback_threadsafe(park, hub)
        deadline = time.monotonic() + _PARKING_SECONDS
        # A hub that has a frame is suspended: its thread is outside, and will be parked if it goes in.
        while any(hub and hub.gr_frame is None for hub in list(awake)) and time.monotonic() < deadline:
            background.sleep(0.002)


@functools.cache
def park_hubs_at_exit() -> None:
    """After the last `atexit` handler, which may still need those threads. Only then does Python drop the argument."""
    if background.gevent_has_patched("threading"):
        atexit.register(id, _HubParking())
