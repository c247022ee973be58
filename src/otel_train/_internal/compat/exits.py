"""Sees the script's calls of `sys.exit`, `exit` and `quit`."""

from __future__ import annotations

import _sitebuiltins
import sys
from collections.abc import Callable
from typing import Any

from otel_train._internal.compat import patches, wrappers
from otel_train._internal.host import tracebacks
from otel_train._internal.util import background


def watch_exits(exiting: Callable[[BaseException], None]) -> None:
    """`exiting` gets the `SystemExit` of each call on the main thread."""

    def wrap(leave: Callable[..., Any]) -> Any:
        @wrappers.stands_for(leave)
        def exit(*args: Any, **kwargs: Any) -> Any:
            try:
                return leave(*args, **kwargs)
            except BaseException as error:
                if background.on_main_thread():
                    exiting(error)
                tracebacks.remove_our_frames(error)
                raise

        return exit

    if not patches.EXITS.applied:
        patches.EXITS.replace(sys, "exit", wrappers.built_in(sys.exit, wrap(sys.exit)))
        patches.EXITS.replace(_sitebuiltins.Quitter, "__call__", wrap(_sitebuiltins.Quitter.__call__))
