"""The queue of facts from the hooks to the core, and the queue of updates from the core to the sinks.

Each has a lock of its own, so a slow sink never holds up a hook.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from itertools import islice, repeat, starmap
from typing import TYPE_CHECKING

from otel_train._internal.core.emitter import Fact
from otel_train._internal.util import background, diagnostics

if TYPE_CHECKING:
    from otel_train._internal.sinks.sink import Sink, Update

MAX_FACTS = 20_000  # past this the training thread empties the queue itself, so memory stays bounded
FACTS_AT_ONCE = 1024  # so that their steps are sent while still in the cache
_SEND_WAIT_SECONDS = 10.0


class Guard:
    """A lock that also keeps out a signal handler which has interrupted the thread that holds it."""

    def __init__(self) -> None:
        self.lock = background.lock()
        self._busy = False

    @contextlib.contextmanager
    def held(self, seconds: float = -1) -> Iterator[bool]:
        """Yields False after `seconds`, or to such a handler."""
        if not self.lock.acquire(timeout=seconds):
            yield False
            return
        interrupted = self._busy
        try:
            self._busy = True
            yield not interrupted
        finally:
            self._busy = interrupted
            self.lock.release()


class FactQueue:
    def __init__(self) -> None:
        self.waiting: deque[Fact] = deque()
        self.guard = Guard()  # of the core. Any thread may append without it

    def after(self, count: int) -> list[Fact]:
        """Those behind the first so many. They stay in the queue."""
        return list(islice(self.waiting, count, None))

    def batches(self, at_most: int | None = None) -> Iterator[list[Fact]]:
        """Takes out the facts that are there now. Gives at least one batch, which may be empty."""
        for left in range(min(len(self.waiting), at_most or len(self.waiting)), -1, -FACTS_AT_ONCE):
            yield list(starmap(self.waiting.popleft, repeat((), min(left, FACTS_AT_ONCE))))


class Outbox:
    def __init__(self) -> None:
        self.waiting: deque[tuple[list[Sink], Update]] = deque()  # appended to under the core's lock, so in order
        self.guard = Guard()  # of the sinks

    def send(self) -> None:
        """Returns when the sinks have had all that was waiting, whichever thread gave it to them."""
        with self.guard.held(_SEND_WAIT_SECONDS) as free:
            if free:
                self.write(len(self.waiting))

    def write(self, count: int) -> None:
        """Give the oldest `count` updates to their sinks. Call it with the guard held."""
        for _ in range(count):
            sinks, update = self.waiting.popleft()
            for sink in tuple(sinks):
                try:
                    sink.write(update)
                except Exception as error:
                    sinks.remove(sink)
                    diagnostics.fault(sink.name, error)
