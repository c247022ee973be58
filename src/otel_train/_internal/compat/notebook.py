"""IPython's cell events, by which a run in a notebook begins and ends."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_train._internal.compat import patches
from otel_train._internal.util.diagnostics import fault


def watch_cells(began: Callable[[], None], ended: Callable[[BaseException | None], None]) -> None:
    """Have the two called around each cell, if there is an IPython shell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    if shell is None or patches.NOTEBOOK.applied:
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
        patches.NOTEBOOK.on_undo(functools.partial(shell.events.unregister, event, callback))
