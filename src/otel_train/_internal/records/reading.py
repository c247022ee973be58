"""Reads many ranks' files, on several cores where they are large."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

from otel_train._internal.records.lines import Depth, Unreadable
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.renumbering import Numbering

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_BYTES_PER_PROCESS = 100_000_000  # less is read before a process has started
MAX_CORES = 8  # a login node is shared


def read_ranks(paths: Sequence[Path], depth: Depth, numbering: Numbering, max_cores: int) -> list[Rank | Unreadable]:
    size = sum(map(size_of, paths)) if depth in ("whole", "outline") else 0
    read = functools.partial(_read, depth, numbering)
    return list(on_cores(min(size // _BYTES_PER_PROCESS, max_cores), read, paths))


def on_cores(most: int, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (processes := min(most, len(items), cores)) < 2:
        yield from map(work, items)
        return
    from concurrent.futures import ProcessPoolExecutor

    # A fork saves each worker its imports, and is safe only with no other thread.
    manner = "fork" if sys.platform == "linux" and threading.active_count() == 1 else "spawn"
    with gc_paused(), ProcessPoolExecutor(processes, multiprocessing.get_context(manner), _follow_parent) as pool:
        yield from pool.map(work, items, chunksize=max(1, len(items) // (16 * processes)))


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Parsed lines have no reference cycles, and the collector would double the time to read them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle. A pool's workers would outlive a parent that is killed."""

    def leave_with(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _read(depth: Depth, numbering: Numbering, path: Path) -> Rank | Unreadable:
    try:
        with gc_paused():
            return Rank(path, depth, numbering)
    except Unreadable as error:
        return error


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # reading it will say why
        return 0
