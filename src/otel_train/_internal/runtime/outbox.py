"""Updates on their way from the core to the sinks, so that a slow sink never holds the core's lock."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from otel_train._internal.util import background, diagnostics

if TYPE_CHECKING:
    from otel_train._internal.sinks.sink import Sink, Update

_SEND_WAIT_SECONDS = 10.0


class Outbox:
    def __init__(self) -> None:
        self.waiting: deque[tuple[list[Sink], Update]] = deque()  # appended to under the core's lock, so in order
        self._lock = background.lock()
        self._sending = False

    @contextlib.contextmanager
    def held(self, seconds: float) -> Iterator[bool]:
        """Locks the sinks. Yields False after `seconds`, or if a signal handler has re-entered us."""
        if not self._lock.acquire(timeout=seconds):
            yield False
            return
        interrupted = self._sending
        try:
            self._sending = True
            yield not interrupted
        finally:
            self._sending = interrupted
            self._lock.release()

    def send(self) -> None:
        """Returns when the sinks have had all that was waiting, whichever thread gave it to them."""
        with self.held(_SEND_WAIT_SECONDS) as free:
            if free:
                self.write(len(self.waiting))

    def write(self, count: int) -> None:
        """Give the oldest `count` updates to their sinks. Call it inside `held`."""
        for _ in range(count):
            sinks, update = self.waiting.popleft()
            for sink in tuple(sinks):
                try:
                    sink.write(update)
                except Exception as error:
                    sinks.remove(sink)
                    diagnostics.fault(sink.name, error)
