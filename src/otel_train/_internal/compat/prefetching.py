"""Times one thread's waits for another that reads a data loader.

A queue, a future, an event and a semaphore all wait on a `threading.Condition`. Those that the reading thread
notifies are the ones that pass its batches on.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from otel_train._internal.compat.patches import CONDITIONS
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.host import tracebacks


class _Reader(threading.local):
    reads = False


class Prefetching:
    def __init__(self, waited: Callable[[float, float], None]) -> None:
        self._waited = waited
        self._thread = _Reader()
        # By id, since a subclass may have no hash, or one that runs the script's code.
        self._conditions: weakref.WeakValueDictionary[int, threading.Condition] = weakref.WeakValueDictionary()

    def add_this_thread(self) -> None:
        self._thread.reads = True
        if not CONDITIONS.applied:
            self._patch()

    def _patch(self) -> None:
        original_wait, original_notify = threading.Condition.wait, threading.Condition.notify

        @stands_for(original_wait)
        def wait(condition: threading.Condition, *args: Any, **kwargs: Any) -> bool:
            start = perf_counter()
            try:
                result = original_wait(condition, *args, **kwargs)
            except BaseException as error:
                tracebacks.remove_our_frames(error)
                raise
            if id(condition) in self._conditions:
                self._waited(start, perf_counter())
            return result

        @stands_for(original_notify)
        def notify(condition: threading.Condition, *args: Any, **kwargs: Any) -> None:
            if self._thread.reads and id(condition) not in self._conditions:
                self._conditions[id(condition)] = condition
            try:
                original_notify(condition, *args, **kwargs)
            except BaseException as error:
                tracebacks.remove_our_frames(error)
                raise

        CONDITIONS.replace(threading.Condition, "wait", wait)
        CONDITIONS.replace(threading.Condition, "notify", notify)
