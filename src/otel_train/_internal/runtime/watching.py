"""Samples the training thread's stack for the watchdog."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_train._internal.host import stacks
from otel_train._internal.runtime.threads import ThreadState

if TYPE_CHECKING:
    from otel_train._internal.core.run import Run
    from otel_train._internal.core.watchdog import StackSample


def watch(run: Run, thread: ThreadState, now: float) -> None:
    run.watchdog.look(now, run.activity(_phase_of_hook(thread.inside)), lambda: _sample(thread))


def job_has_returned(thread: ThreadState) -> bool:
    return thread.site is not None and thread.site.job_has_returned(stacks.frames_of(thread.ident))


def _phase_of_hook(inside: object) -> str | None:
    from otel_train._internal.core.facts import Call

    if not inside:
        return None
    if isinstance(inside, str):
        return inside
    return "evaluation" if isinstance(inside, Call) and inside.optimized and not inside.grad else "forward"


def _sample(thread: ThreadState) -> StackSample:
    from otel_train._internal.core.watchdog import StackSample

    frames = stacks.frames_of(thread.ident)
    return StackSample(
        stack=stacks.formatted(frames),
        phase=stacks.phase_of(frames),
        compiling=stacks.any_is_compiling(),
        debugging=stacks.is_debugging(frames),
        left_loop=thread.site is not None and thread.site.is_left(frames),
    )
