"""Keeps the SDK that `opentelemetry-instrument` sets up from changing the process.

Its threads would take the signals that the script blocks, and its exporters would start gRPC's native library.
Instrumentors are loaded too late to prevent either, so `otel_train.pth` imports this module.
These are `patches.SDK_START`, `patches.SDK_REQUIREMENTS` and a part of `patches.GRPC`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any


class _BeforeSitecustomize:
    """An import finder that finds nothing. Until `sitecustomize` is looked for, `sys.path` may not be complete."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "sitecustomize":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            with contextlib.suppress(ImportError, AttributeError):  # the SDK then starts in its own way
                _guard_set_up()
                _check_requirements_once()


def _guard_set_up() -> None:
    loader: Any = importlib.import_module("opentelemetry.instrumentation.auto_instrumentation")
    from otel_train._internal.compat.grpc_export.exporters import made_with_our_channel
    from otel_train._internal.util.background import signals_blocked

    set_up = loader._load_configurators

    def guarded(*args: Any, **kwargs: Any) -> Any:
        loader._load_configurators = set_up
        with signals_blocked(), made_with_our_channel():
            return set_up(*args, **kwargs)

    loader._load_configurators = guarded


def _check_requirements_once() -> None:
    """The loader would parse a package's metadata twice for each of its instrumentors, and we have ten."""
    loader: Any = importlib.import_module("opentelemetry.instrumentation.auto_instrumentation._load")
    loader.get_dist_dependency_conflicts = functools.lru_cache(1)(loader.get_dist_dependency_conflicts)


sys.meta_path.insert(0, _BeforeSitecustomize())
