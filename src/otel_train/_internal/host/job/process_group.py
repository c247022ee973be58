"""What PyTorch's default process group knows, asked with no collective and no wait for another rank."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any, NamedTuple

from otel_train._internal.host.stacks import main_frames
from otel_train._internal.util import background

_ANSWER_SECONDS = 5.0
_PROVISIONAL_SECONDS = 0.2  # the training thread may be holding the connection, in a wait of its own
_MAX_TRIES = 4
_ID_KEY = "otel_train/{}/id"


class _Question(NamedTuple):
    group: weakref.ref[Any]
    answers: list[str]
    ended: background.Event


_inherited: weakref.ref[Any] | None = None
_unclaimed: _Question | None = None
with_transfers: set[str] = set()  # the names of the groups in which this rank has sent or received
waits = 0  # calls of `Work.wait` and the like, on any thread


def _group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError):  # not built in, or still being imported
        if distributed is not None and distributed.is_initialized():
            return distributed.group.WORLD
    return None


def exists() -> bool:
    """Holds no reference to the group, so any thread may ask while the script is destroying it."""
    with contextlib.suppress(AttributeError, KeyError):
        return bool(sys.modules["torch.distributed"].is_initialized())
    return False


def rank_and_size() -> tuple[int, int] | None:
    group = _group()
    return None if group is None else (group.rank(), group.size())


def spawn_index() -> int | None:
    """The number that `torch.multiprocessing.spawn` gave this process on its machine."""
    for frame in main_frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.multiprocessing.spawn", "_wrap"):
            index = frame.f_locals.get("i")
            return index if isinstance(index, int) else None
    return None


def is_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def agreed_id(proposal: str, provisional: bool = False) -> str | None:
    """The first proposal to reach the rendezvous store. Asked on a thread, since its server may be hung.

    The store answers each rank only once, so the answer to a `provisional` question is kept for the next one.
    """
    global _unclaimed
    if (group := _own_group()) is None:
        return None
    if (question := _unclaimed) is None or question.group() is not group:
        answers: list[str] = []
        ask = functools.partial(_agree, proposal, group.rank(), group.size(), answers)
        question = _Question(weakref.ref(group), answers, background.start(ask, "otel-train-id"))
    del group  # or our background thread might be the one to destroy it
    _unclaimed = question if provisional else None
    question.ended.wait(_PROVISIONAL_SECONDS if provisional else _ANSWER_SECONDS)
    return question.answers[0] if question.answers else None


def a_peer_has_begun() -> bool:
    """Whether another rank has put a run's id in the store, which shows that this job is a training."""
    if (group := _own_group()) is None:
        return False
    answers: list[bool] = []
    ask = functools.partial(_has_id, group.size(), answers)
    del group
    background.start(ask, "otel-train-id").wait(_PROVISIONAL_SECONDS)
    return any(answers)


def count_in(key: str) -> int | None:
    """How many ranks have given this key, with this one. None with no answer in time."""
    if _own_group() is None:
        return None
    answers: list[int] = []

    def ask() -> None:
        with contextlib.suppress(Exception):  # the server has gone
            answers.append(_store().add(f"otel_train/{key}", 1))

    background.start(ask, "otel-train-id").wait(_PROVISIONAL_SECONDS)
    return answers[0] if answers else None


def _has_id(size: int, answers: list[bool]) -> None:
    with contextlib.suppress(Exception):  # the server has gone
        answers.append(_store().check([_ID_KEY.format(size)]))


def _own_group() -> Any:
    group = _group()
    return None if _inherited is not None and _inherited() is group else group  # that connection is the parent's


def _store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def _agree(proposal: str, rank: int, size: int, answers: list[str]) -> None:
    with contextlib.suppress(Exception):  # the server has gone
        store, stale = _store(), ""
        for _ in range(_MAX_TRIES):
            current = store.compare_set(_ID_KEY.format(size), stale, proposal).decode()
            # The store survives an elastic restart. An id that this rank has used is an earlier attempt's.
            if store.add(f"otel_train/{current}/{rank}", 1) == 1:
                answers.append(current)
                return
            stale = current


def note_fork() -> None:
    global _inherited
    _inherited = None if (group := _group()) is None else weakref.ref(group)
