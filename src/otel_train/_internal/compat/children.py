"""Keeps `opentelemetry-instrument` on `PYTHONPATH`, so that a launcher's workers are instrumented too."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from otel_train._internal.compat import patches


def instrument_children() -> None:
    folder = Path(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "").parent
    if folder.parts[-2:] == ("instrumentation", "auto_instrumentation") and str(folder) not in _paths():
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *_paths()])
        patches.CHILDREN.on_undo(lambda: _take_off(str(folder)))


def _take_off(folder: str) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in _paths() if path != folder)


def _paths() -> list[str]:
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
