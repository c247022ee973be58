"""Waits for telemetry to be sent, for no longer than the exit timeout in all."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_train._internal.runtime.exports import Exports

EXPORT_SHARE = 0.9  # of the exit timeout; the rest is for the summary, and for the interpreter to leave


class Flushing:
    def __init__(self) -> None:
        self._exports: Exports | None = None
        self._seconds_left: float | None = None  # None while there is nothing to export
        self._exit_deadline: float | None = None

    @property
    def exports(self) -> Exports:
        """Made on first use, so that a process that never trains does not import the sinks."""
        from otel_train._internal.runtime.exports import Exports

        self._exports = self._exports or Exports()
        return self._exports

    def expect(self, exit_timeout: float) -> None:
        """From now on there is something to export."""
        self._seconds_left = exit_timeout * EXPORT_SHARE

    def limit_to(self, deadline: float) -> None:
        self._seconds_left = deadline - perf_counter()

    def wait(self) -> None:
        if self._seconds_left is not None:
            deadline = perf_counter() + self._seconds_left
            self.exports.wait_for_flush(self._seconds_left)
            self.limit_to(deadline)

    def shut_down(self) -> None:
        if self._exports is not None and self._seconds_left is not None:
            # `atexit` and a signal may both get here, and share one timeout.
            self._exit_deadline = self._exit_deadline or perf_counter() + self._seconds_left
            self._exports.shut_down(self._exit_deadline - perf_counter())

    def release(self) -> bool:
        return self._exports is None or self._exports.release()

    def forget_after_fork(self) -> None:
        if self._exports is not None:
            self._exports.forget_after_fork()
        self._seconds_left = self._exit_deadline = None
