"""Mends two faults of `opentelemetry-instrument`: `patches.LAUNCHER` and `patches.CHILDREN`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from otel_train._internal.compat import patches

_LAUNCHER = "opentelemetry.instrumentation.auto_instrumentation"


def pass_arguments_on() -> None:
    """Show the launcher's parser the command line only up to the program's name.

    Does nothing unless the launcher is calling, on its way to the parser.
    """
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


def instrument_children() -> None:
    """Keep the launcher's folder on `PYTHONPATH`, so that torchrun's workers are instrumented too."""
    folder = Path(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "").parent
    if folder.parts[-2:] == ("instrumentation", "auto_instrumentation") and str(folder) not in _paths():
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *_paths()])
        patches.CHILDREN.on_undo(lambda: _take_off(str(folder)))


def _take_off(folder: str) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in _paths() if path != folder)


def _paths() -> list[str]:
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
