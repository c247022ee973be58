"""Where each thread's facts go.

One thread at a time is the training thread, and its facts reach the core. Any other keeps only its latest few,
in case it turns out to be training too. So a prefetching or serving thread never counts as part of a step.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from otel_train.background import thread_id
from otel_train.core.facts import Fact
from otel_train.process.loop_site import LoopSite

_BACKLOG = 1024


class ThreadState:
    __slots__ = ("append", "aside", "attention", "backlog", "ident", "inside", "site", "steps")

    def __init__(self) -> None:
        self.backlog: deque[Fact] = deque(maxlen=_BACKLOG)
        self.append: Callable[[Fact], None] = self.backlog.append
        self.attention = True  # the next hook must call `Session.attend`
        self.inside: object = False  # the model call that is being timed, or else the name of the phase
        self.aside = False  # what it does is no part of the run
        self.ident = thread_id()
        self.site: LoopSite | None = None
        self.steps = 0  # grows with each update or marked step

    def send_to(self, queue: deque[Fact]) -> None:
        self.append = queue.append
        while self.backlog:
            queue.append(self.backlog.popleft())

    def hold_back(self) -> None:
        self.append = self.backlog.append
        self.attention = True


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = ThreadState()


local = _Local()


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Nothing that this thread does inside is seen: a trainer's sanity check, or its search for a learning rate."""
    real, local.thread = local.thread, ThreadState()
    local.thread.aside, local.thread.inside = True, "other"
    try:
        yield
    finally:
        local.thread = real
