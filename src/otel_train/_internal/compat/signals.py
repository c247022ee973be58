"""Catches the signals that end a job, so that the run can be flushed before the process dies.

A Python handler does not run while its thread sits in a collective, so a thread of ours reads them from the wake-up
descriptor. We install a handler only where the default action would kill, and `getsignal` still shows the default.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_train._internal.compat import patches, wrappers
from otel_train._internal.host.descriptors import high_duplicate
from otel_train._internal.util import background

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_HOLD_SECONDS = 0.5
_POLL_SECONDS = 0.005

_native: Any = importlib.import_module("_signal")  # `signal` calls into it, so even `from signal import` is covered
_socket: Any = importlib.import_module("_socket")  # gevent leaves it alone
_set_handler, _get_handler, _set_wakeup = _native.signal, _native.getsignal, _native.set_wakeup_fd
_WATCHED = frozenset(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))


class Received(NamedTuple):
    name: str
    at: float


class Signals:
    def __init__(self, report_end: Callable[[str], None]) -> None:
        """`report_end` is called on our thread, and the signal kills the process when it returns."""
        self.run_closed = False  # reporting the end no longer needs a lock that the main thread may hold
        self._report_end = report_end
        self._follows_forks = False
        self._blocked: list[int] = []
        self._pythons_handler: int | None = None  # the address of the native handler behind every Python one
        self._requests: dict[int, Callable[[], None]] = {}
        self._forget()

    def _forget(self) -> None:
        self._sockets: tuple[Any, Any] | None = None
        self._listener_ended: background.Event | None = None
        self._lock = background.lock()
        self._owns_wakeup = False
        self._handled: set[int] = set()
        self._fatal: int | None = None
        self._latest: Received | None = None

    def hide_wakeup(self) -> None:
        if patches.WAKE_UP.applied:
            return

        def set_wakeup(descriptor: int, /, **options: Any) -> Any:
            if self._owns_wakeup:
                self._give_wakeup(descriptor, **options)
                previous = -1
            else:
                previous = _set_wakeup(descriptor, **options)
            if descriptor == -1 and self._sockets:
                self._take_wakeup()
            return previous

        wrapper = wrappers.built_in(_set_wakeup, set_wakeup)
        for module in signal, _native:
            patches.WAKE_UP.replace(module, "set_wakeup_fd", wrapper)

    def watch(self) -> None:
        if self._sockets or os.name != "posix" or not background.on_main_thread():
            return
        reader, writer = self._sockets = _socket_pair()
        reader.setblocking(True)  # whatever default timeout the script has set
        writer.setblocking(False)
        self._listener_ended = background.start(self._listen, "otel-train-signals")
        if not patches.SIGNALS.applied:
            self._wrap()
        if (theirs := self._take_wakeup()) != -1:
            self._give_wakeup(theirs)

    def take_as_request(self, name: str, action: Callable[[], None]) -> bool:
        """Call `action` on that signal, which no longer kills. False if the script has it, or off the main thread."""
        number = int(getattr(signal, name, 0))
        if not number or not background.on_main_thread():
            return False
        if signal.getsignal(number) not in (signal.SIG_DFL, self._handle_request):
            return False
        self._requests[number] = action
        signal.signal(number, self._handle_request)
        signal.siginterrupt(number, False)
        return True

    def _handle_request(self, number: int, _: object) -> None:
        self._requests[number]()

    def latest(self) -> Received | None:
        """The last signal that a handler other than ours took."""
        self._read()
        return self._latest

    def release(self) -> None:
        """Restore the default actions. If a fatal signal has arrived, it kills the process now."""
        if self._owns_wakeup and background.on_main_thread():
            self._give_wakeup(-1)
        if self._fatal is not None:
            _die(self._fatal)

    def _take_wakeup(self) -> int:
        assert self._sockets
        previous: int = _set_wakeup(self._sockets[1].fileno(), warn_on_full_buffer=False)
        self._owns_wakeup = True
        if previous == -1:
            self._replace_defaults()
        return previous

    def _give_wakeup(self, descriptor: int, **options: Any) -> None:
        """Hand the descriptor over and remove our handlers: without it they would only delay the exit."""
        _set_wakeup(descriptor, **options)
        self._read()
        self._owns_wakeup = False
        while self._handled:
            number = self._handled.pop()
            # faulthandler may have put its own over ours since. Ours then stays beneath, and acts as the default would.
            if _get_handler(number) == self._handle and native_handler(number) == self._pythons_handler:
                _set_handler(number, _native.SIG_DFL)

    def _replace_defaults(self) -> None:
        if self._owns_wakeup and os.getpid() != 1:  # a container's first process is not killed by default
            for number in _WATCHED:
                # A handler in native code, such as faulthandler's, looks like the default to Python.
                if _get_handler(number) == _native.SIG_DFL and not native_handler(number):
                    self._handled.add(number)
                    _set_handler(number, self._handle)
                    self._pythons_handler = native_handler(number)

    def _handle(self, number: int, _: object) -> None:
        if self._sockets is None or self._listener_ended is None or self._listener_ended.is_set():
            _die(number)
            return
        self._fatal = self._fatal or number
        # The script must not run on. But this may have interrupted it with a lock held that `report_end` needs.
        until, writer = time.monotonic() + _HOLD_SECONDS, self._sockets[1]
        while True:
            try:
                with contextlib.suppress(OSError):
                    writer.send(bytes([number]))
                while self.run_closed or time.monotonic() < until:
                    background.sleep(_POLL_SECONDS)
                return
            except BaseException:  # another signal's handler: a DataLoader's raises when its workers die too
                continue

    def _listen(self) -> None:
        assert self._sockets
        with contextlib.suppress(OSError):  # the script has closed our descriptors
            while self._fatal is None and self._sockets[0].recv(1, _socket.MSG_PEEK):
                self._read()
        if (number := self._fatal) is not None:
            try:
                self._report_end(signal.Signals(number).name)
            finally:
                _die(number)

    def _read(self) -> None:
        if self._sockets is None:
            return
        with self._lock, contextlib.suppress(OSError):
            while self._fatal is None and (received := self._sockets[0].recv(1, _socket.MSG_DONTWAIT)):
                if received[0] in self._handled:
                    self._fatal = received[0]
                    self._sockets[1].send(received)  # for the listener, if this is another thread
                elif received[0] in _WATCHED and _get_handler(received[0]) != self._handle_request:
                    self._latest = Received(signal.Signals(received[0]).name, time.perf_counter())

    def _wrap(self) -> None:
        def shown(handler: Any) -> Any:
            return _native.SIG_DFL if handler == self._handle else handler

        def set_handler(number: int, handler: Any, /) -> Any:
            self._read()  # what has come so far was for the handler before
            previous = _set_handler(number, handler)
            self._handled.discard(number)
            self._replace_defaults()
            return shown(previous)

        def get_handler(number: int, /) -> Any:
            return shown(_get_handler(number))

        patches.SIGNALS.replace(_native, "signal", wrappers.built_in(_set_handler, set_handler))
        patches.SIGNALS.replace(_native, "getsignal", wrappers.built_in(_get_handler, get_handler))
        patches.SIGNALS.on_undo(self._stop)
        if self._follows_forks:  # these hooks can't be withdrawn, and do nothing once we have stopped
            return
        self._follows_forks = True
        # Until a child has dropped our descriptor, a signal for it would be received by its parent, or lost.
        unblock = functools.partial(_native.pthread_sigmask, signal.SIG_UNBLOCK, self._blocked)
        os.register_at_fork(before=self._block, after_in_parent=unblock, after_in_child=self._after_fork)
        os.register_at_fork(after_in_child=unblock)

    def _stop(self) -> None:
        while self._requests:
            if _get_handler(number := self._requests.popitem()[0]) == self._handle_request:
                _set_handler(number, _native.SIG_DFL)
        self.release()
        if self._sockets and self._listener_ended:
            self._sockets[1].close()
            self._listener_ended.wait(_HOLD_SECONDS)
            self._sockets[0].close()
        self._forget()

    def _block(self) -> None:
        # Only ours: a script's handler would run inside the fork hook, where Python ignores what it raises.
        self._blocked[:] = self._handled - _native.pthread_sigmask(signal.SIG_BLOCK, ())
        _native.pthread_sigmask(signal.SIG_BLOCK, self._blocked)

    def _after_fork(self) -> None:
        sockets, self._sockets, self.run_closed = self._sockets, None, False
        if self._owns_wakeup:
            self._give_wakeup(-1)
        for end in sockets or ():
            end.close()
        self._forget()


def native_handler(number: int) -> int | None:
    """Its address, which Python's `getsignal` does not show. None for the default action."""
    address: int | None = _interpreter().PyOS_getsig(number)
    return address


def _socket_pair() -> tuple[Any, Any]:
    low = _socket.socketpair()
    reader, writer = (_socket.socket(fileno=high_duplicate(end.fileno())) for end in low)
    for end in low:
        end.close()
    return reader, writer


@functools.cache
def _interpreter() -> Any:
    """A handle of our own, since the types of `ctypes.pythonapi`'s functions are shared with the script."""
    library = ctypes.PyDLL(None)
    library.PyOS_getsig.restype = ctypes.c_void_p
    return library


def _die(number: int) -> None:
    _interpreter().PyOS_setsig(number, None)  # `signal.signal` is for the main thread only
    os.kill(os.getpid(), number)
