"""Hands a program its arguments untouched: `patches.LAUNCHER`.

The parser of `opentelemetry-instrument` reads the whole command line, and refuses a script's `--config` or `--log` as
an ambiguous abbreviation of its own flags. So it is shown the line only up to the program's name.
"""

from __future__ import annotations

import os
import sys

_LAUNCHER = "opentelemetry.instrumentation.auto_instrumentation"


def pass_arguments_on() -> None:
    """Does nothing unless the launcher is calling, on its way to the parser."""
    launcher, frame = sys.modules.get(_LAUNCHER), sys._getframe()
    while frame.f_back and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (_LAUNCHER, "run"):
        frame = frame.f_back
    if frame.f_back and getattr(launcher, "execl", None) is os.execl:
        end = _place_of_program(sys.argv) + 1
        sys.argv[:], arguments = sys.argv[:end], sys.argv[end:]
        vars(launcher)["execl"] = lambda *program: os.execl(*program, *arguments)


def _place_of_program(line: list[str]) -> int:
    """Each of the launcher's flags has one value, except those with which it starts nothing."""
    place = 1
    while place < len(line) and line[place].startswith("-"):
        if line[place] == "--":
            return place + 1
        place += 1 if "=" in line[place] else 2
    return place
