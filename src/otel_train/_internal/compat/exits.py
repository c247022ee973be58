"""Sees how the script exits: by `sys.exit`, `exit`, `quit` or `os._exit`, or by raising `SystemExit` itself."""

from __future__ import annotations

import _sitebuiltins
import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from otel_train._internal.compat import patches, wrappers
from otel_train._internal.host import tracebacks
from otel_train._internal.util import background


def watch_exits(exiting: Callable[[BaseException], None], leaving_at_once: Callable[[BaseException], None]) -> None:
    """`exiting` gets the `SystemExit` of each call on the main thread, and `leaving_at_once` one for `os._exit`."""
    leave_at_once = os._exit

    def wrap(leave: Callable[..., Any]) -> Any:
        @wrappers.stands_for(leave)
        def exit(*args: Any, **kwargs: Any) -> Any:
            try:
                return leave(*args, **kwargs)
            except BaseException as error:
                if background.on_main_thread():
                    exiting(error)
                tracebacks.remove_our_frames(error)
                raise

        return exit

    def _exit(status: int) -> None:
        # From another thread the training would run on while we report, and might begin a save that is then cut.
        if background.on_main_thread() and isinstance(status, int):
            ending = SystemExit(status)
            ending.__context__ = sys.exc_info()[1]
            with contextlib.suppress(BaseException):  # whatever a signal's handler raises, the script must not go on
                leaving_at_once(ending)
        leave_at_once(status)

    if not patches.EXITS.applied:
        wrapper = wrappers.built_in(leave_at_once, _exit)
        for module in os, sys.modules[os.name]:  # pickle looks for it in the second
            patches.EXITS.replace(module, "_exit", wrapper)
        patches.EXITS.replace(sys, "exit", wrappers.built_in(sys.exit, wrap(sys.exit)))
        patches.EXITS.replace(_sitebuiltins.Quitter, "__call__", wrap(_sitebuiltins.Quitter.__call__))


def watch_exit_code(exiting: Callable[[BaseException], None]) -> None:
    """`exiting` gets the `SystemExit` that ends the process, which is gone by the time that `atexit` runs.

    Python offers no hook for it. But the interpreter asks the exception for its `code`, with no Python frame running.
    """
    if patches.EXIT_CODE.applied or sys.implementation.name != "cpython":
        return
    (members,) = gc.get_referents(vars(SystemExit))
    stored, frame = members["code"], sys._getframe

    def code(error: SystemExit) -> Any:
        if frame().f_back is None:
            with contextlib.suppress(Exception):  # or the exit code would change
                exiting(error)
        return stored.__get__(error)

    def install(descriptor: Any) -> None:
        members["code"] = descriptor
        ctypes.pythonapi["PyType_Modified"](ctypes.py_object(SystemExit))

    install(property(code, stored.__set__, stored.__delete__, stored.__doc__))
    patches.EXIT_CODE.on_undo(lambda: install(stored))
