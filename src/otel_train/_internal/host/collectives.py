"""Which collective this rank is in, from PyTorch's Flight Recorder and the training thread's stack.

It is asked only once the rank has stood still for a while: the entries take 20 ms to read.
"""

from __future__ import annotations

import contextlib
import json
import sys
from types import FrameType
from typing import Any

from otel_train._internal.core.stalls.peer_waits import Collective
from otel_train._internal.host import stacks

_BLOCKING = ("torch.distributed", "torch.nn.parallel.distributed")
_NOT_BLOCKING = ("torch.distributed.checkpoint", "torch.distributed.elastic")  # these wait for storage
_C10D = "torch.distributed.distributed_c10d"


class FlightRecorder:
    def __init__(self) -> None:
        self._gloo: tuple[object, tuple[bool, Collective | None]] | None = None  # a status, and what its entries said
        self._records_nccl = False

    def can_see_waits(self) -> bool:
        """With NCCL the host runs ahead of its collectives, so only the recorder shows that a rank waits."""
        if not _uses_cuda() or self._records_nccl:
            return True
        self._records_nccl = bool(_status("_dump_nccl_trace_json"))
        return self._records_nccl

    def latest(self) -> tuple[bool, Collective | None]:
        """Whether a collective is unfinished, and that one; or else the last that has finished."""
        on_device = _by_nccl(_status("_dump_nccl_trace_json") if _uses_cuda() else {})
        if on_device[0]:
            return on_device
        if (status := _status("_dump_fr_trace_json")) and (self._gloo is None or self._gloo[0] != status):
            self._gloo = status, _by_gloo()
        return self._gloo[1] if status and self._gloo and (self._gloo[1][0] or not on_device[1]) else on_device


def is_in_distributed(frames: list[FrameType]) -> bool:
    """Whether the thread has gone from `torch.distributed` into native code, which is how a wait with no hook looks."""
    inner = next((f for f in reversed(frames) if not stacks.is_in(f, ("otel_train", "torch._ops"))), None)
    return inner is not None and stacks.is_in(inner, _BLOCKING) and not stacks.is_in(inner, _NOT_BLOCKING)


def name_on_stack(frames: list[FrameType]) -> str | None:
    """The function of `torch.distributed` that was called."""
    names = (frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") == _C10D)
    return next((name for name in names if not name.startswith("_")), None)


def _by_nccl(status: dict[str, dict[str, str]]) -> tuple[bool, Collective | None]:
    """From the status alone. Reading NCCL's entries queries CUDA events, which only the training thread may do."""
    # A group's key is this rank's own count of its groups, so only with one group is it the same on every rank.
    group, found = "nccl" if len(status) == 1 else None, None
    for each in status.values():
        enqueued, completed = int(each["last_enqueued_collective"]), int(each["last_completed_collective"])
        if enqueued != completed:
            return True, Collective(None, group, max(completed, 0) + 1)
        found = Collective(None, group, completed) if group and completed >= 0 else None
    return False, found


def _by_gloo() -> tuple[bool, Collective | None]:
    """From the entries: gloo's threads may finish out of order, and its status then looks like a wait."""
    entries = _dump("_dump_fr_trace_json", True).get("entries", [])
    unfinished = [each for each in entries if not each["retired"]]
    if not (entry := unfinished[0] if unfinished else entries[-1] if entries else None):
        return False, None
    name = entry["profiling_name"].rpartition(":")[2].partition(" ")[0]
    place = () if entry["is_p2p"] else (entry["process_group"][0], entry["collective_seq_id"])
    return bool(unfinished), Collective(name, *place)


def _status(function: str) -> dict[str, dict[str, str]]:
    status: dict[str, dict[str, str]] = _dump(function, False).get("pg_status", {})
    return status


def _dump(function: str, with_entries: bool) -> dict[str, Any]:
    """Empty in a release with no such recorder. The JSON form has no stacks, which take seconds."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, RuntimeError, ValueError):
        dump = getattr(sys.modules["torch"]._C._distributed_c10d, function)
        return dict(json.loads(dump(includeCollectives=with_entries, onlyActive=False)))
    return {}


def _uses_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
