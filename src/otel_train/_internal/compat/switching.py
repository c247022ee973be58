"""Shortens the interpreter's switch interval for a moment, so that a waiting thread gets the GIL at once."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator

from otel_train._internal.compat.patches import SWITCH_INTERVAL

_SHORT_SECONDS = 0.000147  # no script would choose this one, so it is known for ours
_usual = [0.005]


@contextlib.contextmanager
def quick_turn() -> Iterator[None]:
    if not SWITCH_INTERVAL.applied:
        SWITCH_INTERVAL.on_undo(put_back)
    if not _is_short():
        _usual[0] = sys.getswitchinterval()
        sys.setswitchinterval(_SHORT_SECONDS)
    try:
        yield
    finally:
        put_back()


def put_back() -> None:
    """An interval that the script has set meanwhile stays."""
    if _is_short():
        sys.setswitchinterval(_usual[0] + 1e-9)  # it is rounded down to microseconds


def _is_short() -> bool:
    return math.isclose(sys.getswitchinterval(), _SHORT_SECONDS, abs_tol=1.5e-6)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=put_back)
