"""Has `faulthandler` write the Python stacks to a file beside the record, if a fatal signal ends the process."""

from __future__ import annotations

import faulthandler
import os
import signal
from pathlib import Path
from typing import Any

from otel_train._internal.compat import patches, wrappers
from otel_train._internal.compat.signals import native_handler
from otel_train._internal.host.descriptors import high_duplicate, is_still_on

_NAMES = "SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL"
_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled


class _Handler:
    """It writes to one descriptor, which each run points at its own file."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self.file: os.stat_result | None = None
        self._installed: list[int | None] = []

    def enable(self) -> None:
        # A JVM or an MPI library that handles these signals must go on getting them first.
        if os.name != "posix" or self.descriptor is not None or _is_enabled() or any(_handlers()):
            return
        with open(os.devnull, "wb") as nowhere:
            self.descriptor = high_duplicate(nowhere.fileno())
        self.file = os.fstat(self.descriptor)
        _enable(self.descriptor)
        self._installed = _handlers()
        if not patches.CRASHES.applied:
            self._hide()

    def disable(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None and _handlers() == self._installed:  # or it would remove a later library's too
            _disable()
            if is_still_on(descriptor, self.file):
                os.close(descriptor)

    def write_to(self, path: Path) -> bool:
        if (descriptor := self.descriptor) is None or not is_still_on(descriptor, self.file):
            return False
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor, inheritable=False)
        self.file = os.fstat(descriptor)
        return True

    def _hide(self) -> None:
        def enable(*args: Any, **kwargs: Any) -> None:
            self.disable()
            _enable(*args, **kwargs)

        def disable() -> bool:
            return self.descriptor is None and bool(_disable())

        def is_enabled() -> bool:
            return self.descriptor is None and _is_enabled()

        for original, wrapper in (_enable, enable), (_disable, disable), (_is_enabled, is_enabled):
            patches.CRASHES.replace(faulthandler, wrapper.__name__, wrappers.built_in(original, wrapper))
        patches.CRASHES.on_undo(self.disable)


_handler = _Handler()
forget_after_fork = _handler.disable  # a child's crash is not its parent's


class CrashFile:
    """Made on the training thread, which so gets the spare stack that reporting a stack overflow takes."""

    def __init__(self) -> None:
        self._path: Path | None = None
        _handler.enable()

    def create(self, path: Path) -> None:
        self._path = path if _handler.write_to(path) else None

    def remove(self) -> None:
        if self._path is not None:
            self._path.unlink()


def _handlers() -> list[int | None]:
    return [native_handler(getattr(signal, name)) for name in _NAMES]
