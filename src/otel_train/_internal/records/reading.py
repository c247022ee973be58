"""Reads many ranks' files, on several cores where they are large."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path

from otel_train._internal.records.lines import Depth, Unreadable
from otel_train._internal.records.ranks import Rank

_BYTES_PER_PROCESS = 100_000_000  # less is read before a process has started
MAX_CORES = 8  # a login node is shared


def read_ranks(depths: Mapping[Path, Depth], max_cores: int) -> list[Rank | Unreadable]:
    size = sum(_size(path) for path, depth in depths.items() if depth == "whole")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (processes := min(size // _BYTES_PER_PROCESS, len(depths), cores, max_cores)) < 2:
        return list(map(_read, depths, depths.values()))
    from concurrent.futures import ProcessPoolExecutor

    with gc_paused(), ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        return list(pool.map(_read, depths, depths.values()))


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


def _read(path: Path, depth: Depth) -> Rank | Unreadable:
    try:
        with gc_paused():
            return Rank(path, depth)
    except Unreadable as error:
        return error


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # reading it will say why
        return 0
