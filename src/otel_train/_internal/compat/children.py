"""Has the workers that a launcher starts instrumented too."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def instrument_children() -> None:
    """Older releases of `opentelemetry-instrument` take themselves off PYTHONPATH, and miss torchrun's workers."""
    folder = Path(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "").parent
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if folder.parts[-2:] == ("instrumentation", "auto_instrumentation") and str(folder) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *paths])
