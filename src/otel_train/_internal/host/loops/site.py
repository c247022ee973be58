"""Whether the training thread can still get back to the place where it last took a step.

That tells a hang from a script that has gone on to other work.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable
from types import CodeType, FrameType

from otel_train._internal.host import stacks
from otel_train._internal.host.loops.flow import flow_of, leads_to, line_of

# Their loops only wait for the next job or cell.
_DISPATCHERS = ("multiprocessing.", "concurrent.", "threading.", "IPython.", "code.", "_pyrepl.", "ray._private.")


class LoopSite:
    """Made on the training thread, during a step. Keeps no frame alive."""

    def __init__(self) -> None:
        frames = stacks.frames_up_to(sys._getframe(1))
        self._places = [(frame.f_code, frame.f_lasti) for frame in frames]
        self._modules = [frame.f_globals.get("__name__") for frame in frames]
        self.handling = id(sys.exc_info()[1])  # a whole training may run inside an `except`

    def job_has_returned(self, frames: list[FrameType]) -> bool:
        """Whether a thread, a pool's worker or a kernel is done with the function or the cell that trained."""
        job = self._job()
        return bool(job) and not any(frame.f_code is job[0][0] for frame in frames)

    def leads_back(self, frames: list[FrameType]) -> bool:
        """Whether a loop in Python would bring the thread to that place again."""
        job = self._job()
        return any(f.f_code is code and leads_to(code, f.f_lasti, offset) for f in frames for code, offset in job)

    def comes_again_without(self, other: LoopSite, now: LoopSite) -> bool:
        """Whether the thread can get from `now` back to this place, and not pass the other on the way."""
        here, avoided = dict(self._job()), dict(other._job())
        return any(
            code in here
            and avoided.get(code) not in (offset, here[code])
            and leads_to(code, offset, here[code], avoided.get(code))
            for code, offset in now._job()
        )

    def takes_turns_with(self, other: LoopSite) -> bool:
        """Whether one pass of the loop around both places can reach both, unlike the branches of an `if`."""
        for (code, here), (other_code, there) in zip(self._job(), other._job(), strict=False):
            if code is not other_code:
                break
            if here != there:
                flow = flow_of(code)
                shared = flow.loops_around(flow.place(here)).keys() & flow.loops_around(flow.place(there)).keys()
                head = flow.instructions[max(shared)].offset if shared else None
                return leads_to(code, here, there, head) or leads_to(code, there, here, head)
        return False

    def always_follows(self, other: LoopSite, start: LoopSite) -> bool:
        """Whether every way from `start` to this place passes the other."""
        before = start._job()
        for depth, ((code, here), (other_code, there)) in enumerate(zip(self._job(), other._job(), strict=False)):
            if code is not other_code:
                break
            if here != there:
                is_in_it = before[:depth] == self._job()[:depth] and depth < len(before) and before[depth][0] is code
                return not leads_to(code, before[depth][1] if is_in_it else 0, here, there)
        return False

    def line(self) -> Hashable:
        """The same for every call that is made there, by the same callers."""
        return tuple(self._job())

    def loops(self) -> set[Hashable]:
        """Those around the place. A function that is called from two lines has two sets of loops."""
        job = self._job()
        return {
            (*job[:depth], code, first)
            for depth, (code, offset) in enumerate(job)
            if not _calls_hooks(self._modules[depth - len(job)])
            for first in flow_of(code).loops_around(flow_of(code).place(offset))
        }

    def is_in_loop(self, code: CodeType, first: int) -> bool:
        flow = flow_of(code)
        return any(each is code and first in flow.loops_around(flow.place(offset)) for each, offset in self._places)

    def users_line(self) -> str | None:
        """The innermost that is in no library."""
        own = next((place for place in reversed(self._job()) if not stacks.is_library(place[0].co_filename)), None)
        if own is None or (number := line_of(*own)) is None:
            return None
        return stacks.users_line(stacks.as_text([stacks.Line(own[0].co_filename, number, own[0].co_name)]))

    def is_inside(self, package: str) -> bool:
        return any(str(module).startswith(package) for module in self._modules)

    def functions(self) -> list[str]:
        return [code.co_name for code, _ in self._places]

    def is_left(self, frames: list[FrameType]) -> bool:
        if self.leads_back(frames):
            return False
        if self.job_has_returned(frames):
            return True
        # A loop in native code leaves every frame around it where it was.
        for frame, (code, offset) in zip(frames, self._places, strict=False):
            if frame.f_code is not code:
                return False
            if frame.f_lineno != line_of(code, offset):
                return True
        return False

    def is_returning(self, frames: list[FrameType]) -> bool:
        """Whether the function with the loop, or one around it, is gone, and its caller has yet to go on.

        Its locals are freed then. With DDP's goes the process group, and the peers fail at that very moment.
        """
        places = itertools.zip_longest(frames[: len(self._places)], self._places)
        for depth, (frame, (code, offset)) in enumerate(places):
            if frame is None or frame.f_code is not code:  # a finalizer or a signal handler may be in its place
                gone = zip(self._places[depth:], self._modules[depth:], strict=True)
                in_a_callee = any(leads_to(*place, place[1]) for place, module in gone if not _calls_hooks(module))
                return leads_to(code, offset, offset) or (in_a_callee and not self.leads_back(frames))
            if frame.f_lasti != offset:
                break
        return False

    def _job(self) -> list[tuple[CodeType, int]]:
        dispatching = [at for at, module in enumerate(self._modules) if f"{module}.".startswith(_DISPATCHERS)]
        return self._places[dispatching[-1] + 1 :] if dispatching else self._places


def _calls_hooks(module: object) -> bool:
    """Its loops are over hooks, and no part of the script's."""
    return str(module).startswith(("torch.optim.", "otel_train."))
