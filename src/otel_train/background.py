"""Threads of ours, which the script must not notice."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_signals: Any = importlib.import_module("_signal")  # what `signal` wraps, with none of its enums to build
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # faulthandler must still see these


def start(work: Callable[[], None], name: str) -> threading.Event:
    """Run it on a daemon thread that takes no signals. Gives an event that is set when it has ended."""
    ended = threading.Event()

    def run() -> None:
        try:
            work()
        finally:
            ended.set()

    with signals_blocked():
        if _gevent_has_patched("threading"):  # a greenlet that waited for the collector would hold up the script
            unpatched("_thread", "start_new_thread")(run, ())
        else:
            threading.Thread(target=run, name=name, daemon=True).start()
    return ended


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads that start inside keep them blocked. Any other thread would take a signal that the script has blocked."""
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
    """As `sys._current_frames` has it."""
    return int(unpatched("_thread", "get_ident")())


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def unpatched(module: str, name: str) -> Any:
    """A function of the standard library, and not gevent's stand-in for it."""
    if _gevent_has_patched(module):
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(sys.modules[module], name)


def _gevent_has_patched(module: str) -> bool:
    return bool(getattr(sys.modules.get("gevent.monkey"), "saved", {}).get(module))
