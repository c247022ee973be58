"""Our callbacks in public hooks: the garbage collector's, and IPython's around a cell. They change nobody's code."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from time import perf_counter_ns
from typing import Any

from otel_train._internal.compat.patches import Undoable
from otel_train._internal.util.diagnostics import fault

_in_collector, _in_shell = Undoable(), Undoable()
_sums = {"start": 0, "stop": 0}  # of the times at which the collections did so


def _adds_the_time(moment: str) -> property:
    return property(partial(next, map(partial(_sums.__setitem__, moment), accumulate(iter(perf_counter_ns, None)))))


class _Moments:
    start, stop = _adds_the_time("start"), _adds_the_time("stop")


# It is made of built-in functions alone. In one written in Python, a signal's handler could run, and what it raised
# would be ignored: Ctrl-C would be lost. `torch.compile` would try to compile it, too.
_callback = partial(getattr, _Moments())  # it is called with "start" or "stop", and one more argument


def watch_garbage() -> None:
    if not _in_collector.applied:
        gc.callbacks.append(_callback)
        _in_collector.on_undo(_unwatch_garbage)


def garbage_seconds() -> float:
    """So far. Only a difference has a meaning, and a reading during a collection is off by the clock's own value."""
    return (_sums["stop"] - _sums["start"]) / 1e9


def _unwatch_garbage() -> None:
    if _callback in gc.callbacks:
        gc.callbacks.remove(_callback)


def watch_cells(began: Callable[[], None], ended: Callable[[BaseException | None], None]) -> None:
    """Have the two called around each cell, if there is an IPython shell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    if shell is None or _in_shell.applied:
        return

    def before(*_: Any) -> None:
        try:
            began()
        except Exception as error:
            fault("the notebook hook", error)

    def after(result: Any = None) -> None:
        try:
            ended(getattr(result, "error_in_exec", None))
        except Exception as error:
            fault("the notebook hook", error)

    for event, callback in ("pre_run_cell", before), ("post_run_cell", after):
        shell.events.register(event, callback)
        _in_shell.on_undo(partial(shell.events.unregister, event, callback))
