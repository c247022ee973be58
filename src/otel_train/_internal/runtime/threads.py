"""Where each thread's facts go.

One thread at a time is the training thread, and its facts reach the core. Any other keeps only its latest few,
in case it turns out to be training too. So a prefetching or serving thread never counts as part of a step.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.host.loop_site import LoopSite
from otel_train._internal.util.background import thread_id

_BACKLOG = 1024


class ThreadState:
    __slots__ = ("backlog", "emit", "ident", "ignored", "inside", "must_check_in", "site", "steps")

    def __init__(self) -> None:
        self.backlog: deque[Fact] = deque(maxlen=_BACKLOG)
        self.emit = Emitter(self.backlog.append)
        self.must_check_in = True  # the next hook must call `RunControl.check_in`
        self.inside: object = False  # the model call that is being timed, or else the name of the phase
        self.ignored = False  # what it does is no part of the run
        self.ident = thread_id()
        self.site: LoopSite | None = None
        self.steps = 0  # grows with each update or marked step

    def send_to(self, queue: deque[Fact]) -> None:
        self.emit.put = queue.append
        while self.backlog:
            queue.append(self.backlog.popleft())

    def buffer_facts(self) -> None:
        self.emit.put = self.backlog.append
        self.must_check_in = True


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = ThreadState()


local = _Local()


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Nothing that this thread does inside is seen: a trainer's sanity check, or its search for a learning rate."""
    real, local.thread = local.thread, ThreadState()
    local.thread.ignored, local.thread.inside = True, "other"
    try:
        yield
    finally:
        local.thread = real
