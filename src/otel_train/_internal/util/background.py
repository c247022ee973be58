"""Threads, locks and events that take no signals from the script, and work under gevent."""

from __future__ import annotations

import _thread
import contextlib
import importlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_signals: Any = importlib.import_module("_signal")  # what `signal` wraps, with none of its enums to build
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # faulthandler must still see these


class Event:
    """As `threading.Event`, which gevent replaces by one that a real thread can't wait for."""

    def __init__(self) -> None:
        self._set = False
        self._gate = unpatched("_thread", "allocate_lock")()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        with contextlib.suppress(RuntimeError):  # it is open already
            self._gate.release()

    def clear(self) -> None:
        self._set = False

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._set and (left := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, threading.TIMEOUT_MAX)) and self._set:
                with contextlib.suppress(RuntimeError):
                    self._gate.release()  # for the next that waits
        return self._set


def lock() -> _thread.RLock:
    """A lock between real threads, even under gevent."""
    return _thread.RLock()


def sleep(seconds: float) -> None:
    """The real `time.sleep`: gevent's would let the script's other greenlets run."""
    unpatched("time", "sleep")(seconds)


def start(work: Callable[[], None], name: str) -> Event:
    """Run it on a daemon thread that takes no signals. Gives an event that is set when it has ended."""
    ended = Event()

    def run() -> None:
        try:
            work()
        finally:
            ended.set()

    with signals_blocked():
        if gevent_has_patched("threading"):  # a greenlet that waited for the collector would hold up the script
            unpatched("_thread", "start_new_thread")(run, ())
        else:
            threading.Thread(target=run, name=name, daemon=True).start()
    return ended


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads that start inside inherit the mask, so they never take a signal that the script has blocked."""
    if not hasattr(_signals, "pthread_sigmask"):
        yield
        return
    numbers = _signals.valid_signals() - {getattr(_signals, name) for name in _CRASHES}
    before = _signals.pthread_sigmask(_signals.SIG_BLOCK, ())
    try:
        _signals.pthread_sigmask(_signals.SIG_BLOCK, numbers)
        yield
    finally:
        if _signals.SIGPIPE in _signals.sigpending() - before:  # from a write of ours to a closed pipe
            _signals.sigwait([_signals.SIGPIPE])
        _signals.pthread_sigmask(_signals.SIG_SETMASK, before)


def thread_id() -> int:
    """The real thread's id, as `sys._current_frames` has it."""
    return int(unpatched("_thread", "get_ident")())


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def unpatched(module: str, name: str) -> Any:
    """A function of the standard library, and not gevent's stand-in for it."""
    if gevent_has_patched(module):
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(sys.modules[module], name)


def gevent_has_patched(module: str) -> bool:
    return bool(getattr(sys.modules.get("gevent.monkey"), "saved", {}).get(module))
