"""Which collective a wait was for, and in which process group."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.core.facts import WaitedIn

_C10D = "torch.distributed.distributed_c10d"
_SHORTEST_SECONDS = 2e-5  # a wait that only queues one on a GPU is not worth the look
_NAMED_RANKS = 4
_UNKNOWN = AttributeError, KeyError, RuntimeError, TypeError, ValueError  # to this backend, or the group is gone
# By the start of c10d's name for the function, or of its `OpType`, in lower case and with no underscores.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "monitoredbarrier": "barrier",
    **{name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv")},
}


@dynamo.hidden
def waited_in(awaited: Any, collective: str | None, seconds: float) -> WaitedIn | None:
    """For the wrapper of a wait. A `Work` does not know its group, but the blocking function that made it does."""
    if seconds < _SHORTEST_SECONDS:
        return None
    distributed: Any = torch.distributed
    caller, group = sys._getframe(1), None
    while caller.f_back is not None and caller.f_globals.get("__name__", "").startswith("otel_train."):
        caller = caller.f_back
    with contextlib.suppress(*_UNKNOWN):
        group = distributed.group.WORLD if distributed.get_pg_count() == 1 else None
        if issubclass(type(awaited), distributed.ProcessGroup):
            collective, group = collective or "barrier", awaited
        elif caller.f_globals.get("__name__") == _C10D and "group" in caller.f_code.co_varnames:
            collective, group = _kind(caller.f_code.co_name), caller.f_locals["group"] or distributed.group.WORLD
        if collective is None and issubclass(type(awaited), distributed.Work):
            collective = _kind(_op_types()[distributed.Work._get_op_type(awaited)])
    return WaitedIn(collective, group_in_words(group))


def group_in_words(group: Any) -> str | None:
    distributed: Any = torch.distributed
    with contextlib.suppress(*_UNKNOWN):
        if group is not None and group.size() == distributed.group.WORLD.size():
            return "all ranks"
        if group is not None and len(ranks := distributed.get_process_group_ranks(group)) > _NAMED_RANKS:
            return f"{len(ranks)} ranks from {min(ranks)} to {max(ranks)}"
        return None if group is None else f"ranks {', '.join(map(str, ranks))}"
    return None


@functools.cache
def _op_types() -> dict[int, str]:
    kinds: Any = torch._C._distributed_c10d
    return {int(each): name for name, each in kinds.OpType.__members__.items()}


def _kind(name: str) -> str | None:
    name = name.lower().replace("_", "")
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)
