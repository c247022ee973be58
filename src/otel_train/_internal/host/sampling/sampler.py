"""When to look at the training thread, and what a look says of the moment that it was meant for.

A look needs the GIL. If the training thread holds that, the look comes when the thread lets go, or else after the
switch interval of 5 ms. So a look that was kept waiting for less is at the line *after* the busy code, and only one
that had to force its turn is inside it. Busy code that never lasts 5 ms can't be placed.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import NamedTuple, Protocol

from otel_train._internal.core.speed.lines import UNPLACED, Place, Sample
from otel_train._internal.host import stacks
from otel_train._internal.host.sampling.places import Places
from otel_train._internal.host.sampling.workers import WorkerLines
from otel_train._internal.util import background, own_time

if sys.platform == "linux":
    import resource

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 0.5  # between two samples
_RUN_SHARE = 1 / 200  # of the time so far, within those. The standard error of a share is then at most 2.5 points
_PROMPT_SECONDS = 0.0005
_MAX_ENDS = 256
_FOLLOWED = 8  # each such sample of busy code is followed by a look for that code's end
_COUNTED = 64  # samples between two readings of our own CPU time


class Watched(Protocol):
    """A thread, as the hooks describe it."""

    ident: int
    inside: object
    waiting: tuple[float, str | None] | None


class _Look(NamedTuple):
    at: float
    place: Place | None
    is_forced: bool
    let_go_at: object  # where the thread was, if it kept us waiting and then let go


class Sampler:
    def __init__(self, thread: Watched, add: Callable[[Sample], None], is_wanted: Callable[[], bool]) -> None:
        self.thread, self.accelerated = thread, False
        self.workers = WorkerLines()
        self._add, self._is_wanted = add, is_wanted
        self._places, self._chance = Places(), random.Random().random
        self._busy_before: dict[object, Place | None] = {}  # the code that ends where the thread lets go
        self._busy_samples = self._last_busy = 0
        self._timer = background.unpatched("_thread", "allocate_lock")()  # it is never released
        self._timer.acquire()

    def run(self) -> None:
        began, count, used = perf_counter(), 0, thread_time()
        while self._is_wanted():
            now, count = perf_counter(), count + 1
            mean = min(max((now - began) * _RUN_SHARE, _SHORTEST_SECONDS), _LONGEST_SECONDS)
            moment = now + mean * (0.5 + self._chance())  # or a loop of the same period would meet every look
            look = self._sample(moment, count)
            # No sample was due while this one was kept waiting.
            self._add((moment, mean + max(0.0, look.at - moment), look.place))
            if look.is_forced:
                self._follow(look, count)
            if not count % _COUNTED:
                before, used = used, thread_time()
                own_time.spent.seconds += used - before

    def _sample(self, moment: float, count: int) -> _Look:
        if self._last_busy and count < self._last_busy + _COUNTED:  # ask early, so as to be let in at that moment
            early = self._look(moment - sys.getswitchinterval())
            if early.is_forced:
                return early
        look = self._look(moment)
        if look.let_go_at is not None:
            return _Look(look.at, self._busy_before.get(look.let_go_at, UNPLACED), False, None)
        return look

    def _follow(self, busy: _Look, count: int) -> None:
        self._last_busy, self._busy_samples = count, self._busy_samples + 1
        if self._busy_samples <= _COUNTED or not self._busy_samples % _FOLLOWED:
            after = self._look(perf_counter() + _PROMPT_SECONDS / 5)
            if after.let_go_at is not None and len(self._busy_before) < _MAX_ENDS:
                self._busy_before[after.let_go_at] = busy.place

    def _look(self, moment: float) -> _Look:
        blocked, wait = _times_blocked(), max(0.0, moment - perf_counter())
        self._timer.acquire(timeout=wait)
        now, thread = perf_counter(), self.thread
        inside, is_waiting = thread.inside, thread.waiting is not None
        # A wait for a CPU makes it late too, but does not move it within the script.
        was_held = now - moment > _PROMPT_SECONDS and (
            blocked is None or (_times_blocked() or 0) > blocked + (wait > 0)
        )
        is_forced = was_held and now - moment >= sys.getswitchinterval()
        is_own = not is_waiting and (not inside or (type(inside) is str and inside == "data"))
        frames = stacks.frames_of(thread.ident) if is_own or was_held else []
        if frames and was_held and not is_forced:
            where = [(id(each.f_code), each.f_lasti) for each in frames]
            return _Look(now, None, False, hash(tuple(where)))
        place = self._places.of(frames, "data" if inside else "other", self.accelerated) if is_own else None
        if inside and is_own and self.workers.are_awaited(frames):
            del frames  # they must not outlive the thread's wait
            place = self.workers.busy_line() or place
        return _Look(now, place, is_forced, None)


def _times_blocked() -> int | None:
    """How often this thread has had to wait for something. Only Linux tells."""
    return (resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or None) if sys.platform == "linux" else None
