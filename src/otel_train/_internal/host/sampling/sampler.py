"""When to look at the training thread, and what a look says of the moment that it was meant for.

A look needs the GIL. If the training thread holds that, the look comes when the thread lets go, or else after the
switch interval of 5 ms. So a look that was kept waiting for less is at the line *after* the busy code, and only one
that had to force its turn is inside it. For busy code that never lasts 5 ms, the interval has to be shortened.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
_PROMPT_SECONDS = 0.00015  # a timer is as late as this anyway
_NEAR_SECONDS = 0.0005  # the thread is then still on about the same line
_MAX_ENDS = 256
_UNPLACED_SHARES = 0.03, 0.1  # of the latest samples, at which quick turns end and begin
_FOLLOWED = 8  # each such sample of busy code is followed by a look for that code's end
_COUNTED = 64  # samples between two readings of our own CPU time


class Watched(Protocol):
    """A thread, as the hooks describe it."""

    ident: int
    inside: object
    waiting: tuple[float, str | None] | None


class _Look(NamedTuple):
    place: Place | None
    is_forced: bool
    let_go_at: object  # where the thread was, if it kept us waiting and then let go


class Sampler:
    def __init__(self, thread: Watched, add: Callable[[Sample], None], is_wanted: Callable[[], bool]) -> None:
        self.thread, self.accelerated = thread, False
        self.workers = WorkerLines()
        self.quick_turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self._unplaced, self._needs_quick_turns = 0.0, False
        self._add, self._is_wanted = add, is_wanted
        self._places, self._chance = Places(), random.Random().random
        self._busy_before: dict[object, Place | None] = {}  # the code that ends where the thread lets go
        self._busy_samples = self._last_busy = 0
        self._timer = background.unpatched("_thread", "allocate_lock")()  # it is never released
        self._timer.acquire()

    def run(self) -> None:
        """The moments don't depend on what is seen, or a loop's own rhythm would choose them."""
        began = moment = perf_counter()
        count, used = 0, thread_time()
        while self._is_wanted():
            count += 1
            look = self._sample(moment, count)
            if look.is_forced:
                self._follow(look, count)
            now, first, seconds = perf_counter(), moment, 0.0
            while moment <= now or not seconds:  # it also stands for those that fell due while it was kept waiting
                mean = min(max((moment - began) * _RUN_SHARE, _SHORTEST_SECONDS), _LONGEST_SECONDS)
                moment, seconds = moment + mean * (0.5 + self._chance()), seconds + mean
            self._add((first, seconds, look.place))
            if not count % _COUNTED:
                before, used = used, thread_time()
                own_time.spent.seconds += used - before

    def _sample(self, moment: float, count: int) -> _Look:
        if self._needs_quick_turns or (self._last_busy and count < self._last_busy + _COUNTED):
            early = self._look(moment - sys.getswitchinterval())  # so as to be let in at that moment
            if self._needs_quick_turns:
                self._note(self._meant_by(early) is UNPLACED)
            if early.is_forced:
                return early
        if self._needs_quick_turns:
            with self.quick_turn():
                self._timer.acquire(timeout=max(0.0, moment - perf_counter()))
            return _Look(self._place(), False, None)
        look = self._look(moment)
        self._note((place := self._meant_by(look)) is UNPLACED)
        return _Look(place, look.is_forced, None)

    def _meant_by(self, look: _Look) -> Place | None:
        return self._busy_before.get(look.let_go_at, look.place)

    def _note(self, is_unplaced: bool) -> None:
        self._unplaced += (is_unplaced - self._unplaced) / _COUNTED
        self._needs_quick_turns = self._unplaced > _UNPLACED_SHARES[not self._needs_quick_turns]

    def _follow(self, busy: _Look, count: int) -> None:
        self._last_busy, self._busy_samples = count, self._busy_samples + 1
        if self._busy_samples <= _COUNTED or not self._busy_samples % _FOLLOWED:
            after = self._look(perf_counter() + _PROMPT_SECONDS)
            if after.place is UNPLACED and len(self._busy_before) < _MAX_ENDS:
                self._busy_before[after.let_go_at] = busy.place

    def _look(self, moment: float) -> _Look:
        blocked, start = _times_blocked(), perf_counter()
        self._timer.acquire(timeout=max(0.0, moment - start))
        late = perf_counter() - max(moment, start)
        # A wait for a CPU makes it late too, but does not move it within the script.
        if late <= _PROMPT_SECONDS or (blocked and (_times_blocked() or 0) <= blocked + (moment > start)):
            return _Look(self._place(), False, None)
        if late >= sys.getswitchinterval():
            return _Look(self._place(), True, None)
        where = hash(tuple((id(each.f_code), each.f_lasti) for each in stacks.frames_of(self.thread.ident)))
        return _Look(self._place() if late <= _NEAR_SECONDS else UNPLACED, False, where)

    def _place(self) -> Place | None:
        thread = self.thread
        if thread.waiting is not None or ((inside := thread.inside) and not (type(inside) is str and inside == "data")):
            return None
        frames = stacks.frames_of(thread.ident)
        place = self._places.of(frames, "data" if inside else "other", self.accelerated)
        awaits_workers = inside and self.workers.are_awaited(frames)
        del frames  # they must not outlive their calls
        return (self.workers.busy_line() if awaits_workers else None) or place


def _times_blocked() -> int | None:
    """How often this thread has had to wait for something. Only Linux tells."""
    return (resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or None) if sys.platform == "linux" else None
