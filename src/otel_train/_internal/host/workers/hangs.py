"""Which of a loader's workers the training thread is waiting for, and where that worker is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from otel_train._internal.host import stacks
from otel_train._internal.host.stacks import Line
from otel_train._internal.util import stored

LOADERS = "torch.utils.data.dataloader", "torchdata.stateful_dataloader"


class Awaited(NamedTuple):
    number: int
    pid: int
    lines: list[Line]  # none where they can't be read, or say nothing
    is_suspended: bool = False

    @property
    def name(self) -> str:
        return name_of(self.number, self.pid) + ", which is suspended" * self.is_suspended


def name_of(number: int | None, pid: int | None) -> str:
    return ("a loader worker" if number is None else f"loader worker {number}") + f" (pid {pid})" * (pid is not None)


def stack_with_worker(frames: list[FrameType]) -> str:
    """A thread's stack as text. If the thread waits for a loader's worker, that worker's name and stack follow."""
    own = stacks.formatted((frame, frame.f_lineno) for frame in frames)
    if (worker := awaited(frames)) is None:
        return own
    return "\n".join(filter(None, [own, f"  {stacks.WAITING_FOR}{worker.name}", stacks.as_text(worker.lines)]))


def iterator_in(frames: Iterable[FrameType]) -> dict[str, Any]:
    """The attributes of the loader's iterator that these frames take a batch from, or are making."""
    for frame in frames:
        if frame.f_code.co_name in ("_get_data", "__init__") and stacks.is_in(frame, LOADERS):
            return stored.attributes(frame.f_locals.get("self"))
    return {}


def awaited(frames: list[FrameType]) -> Awaited | None:
    """The worker whose batch is due. If that one is idle, another that holds the GIL is blocking their shared queue."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):  # the loader is built otherwise
        iterator = iterator_in(frame for frame in frames if frame.f_code.co_name == "_get_data")
        tasks, workers = sorted(iterator["_task_info"].copy().items()), iterator["_workers"]
        due = [task[0] for _, task in tasks if len(task) == 1]
        for number in dict.fromkeys([*due, *range(len(workers))]):
            is_due = due[:1] == [number]
            if iterator["_workers_status"][number] and (found := _unless_idle(number, workers[number].pid, is_due)):
                return found
    return None


def _unless_idle(number: int, pid: int, is_due: bool) -> Awaited | None:
    from otel_train._internal.host.workers.remote_stack import stack_of

    if _is_suspended(pid):
        return Awaited(number, pid, [], is_suspended=True)
    if not (lines := stack_of(pid)):
        return Awaited(number, pid, []) if is_due else None
    lines = from_the_loop(lines)
    return None if is_idle(lines) else Awaited(number, pid, lines)


def is_idle(lines: list[Line]) -> bool:
    return any(each.function == "get" and each.file.endswith("multiprocessing/queues.py") for each in lines[1:2])


def from_the_loop(lines: list[Line]) -> list[Line]:
    """A forked worker's stack begins with its parent's frames, and an error's text with those of its causes."""
    return lines[max((at for at, line in enumerate(lines) if line.function == "_worker_loop"), default=0) :]


def _is_suspended(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False
