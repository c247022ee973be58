"""Times Python's garbage collector.

The callback is made of built-in functions alone. In one written in Python, a signal's handler could run, and what it
raised would be ignored: Ctrl-C would be lost. `torch.compile` would try to compile it, too.
"""

from __future__ import annotations

import gc
from functools import partial
from itertools import accumulate
from time import perf_counter_ns

from otel_train._internal.compat import patches

_sums = {"start": 0, "stop": 0}  # of the times at which the collections did so


def _adds_the_time(moment: str) -> property:
    return property(partial(next, map(partial(_sums.__setitem__, moment), accumulate(iter(perf_counter_ns, None)))))


class _Moments:
    start, stop = _adds_the_time("start"), _adds_the_time("stop")


_callback = partial(getattr, _Moments())  # it is called with "start" or "stop", and one more argument


def watch() -> None:
    if not patches.GARBAGE.applied:
        gc.callbacks.append(_callback)
        patches.GARBAGE.on_undo(_unwatch)


def seconds() -> float:
    """So far. Only a difference has a meaning, and a reading during a collection is off by the clock's own value."""
    return (_sums["stop"] - _sums["start"]) / 1e9


def _unwatch() -> None:
    if _callback in gc.callbacks:
        gc.callbacks.remove(_callback)
