"""IPython's cell events. A kernel outlives its trainings, so exit is no place to end one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from otel_train._internal.util.diagnostics import fault


def watch_cells(began: Callable[[], None], ended: Callable[[BaseException | None], None]) -> bool:
    """Have the two called around each cell. False where there is no IPython shell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    if shell is None:
        return False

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

    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", after)
    return True
