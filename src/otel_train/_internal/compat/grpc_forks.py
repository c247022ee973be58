"""Stops a gRPC export from crashing the training's forked children, such as a DataLoader's workers."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from otel_train._internal.compat import grpc_start, patches
from otel_train._internal.compat.grpc_relay import Relay
from otel_train._internal.util.diagnostics import warn_once

_REMEDY = "set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"

_relay = Relay()
_relayed_exporters: weakref.WeakSet[Any] = weakref.WeakSet()


def protect(parts: Iterable[Any]) -> None:
    """Call before the first export. Starts gRPC with no fork handlers, or else exports through a helper process."""
    kind = _exporter_class()
    exporters = [part for part in parts if kind and isinstance(part, kind)]
    if exporters and hasattr(os, "fork") and not grpc_start.start_without_fork_handlers():
        _relayed_exporters.update(exporters)
        if not patches.GRPC_RELAY.applied:
            direct = kind._export

            def export(exporter: Any, data: Any) -> Any:
                return (_relayed if exporter in _relayed_exporters else direct)(exporter, data)

            # On the class: the log exporter calls `OTLPExporterMixin._export(self, ...)`.
            patches.GRPC_RELAY.replace(kind, "_export", export)


def note_fork() -> None:
    """With no fork handlers, the gRPC that a child inherits can't be used: `patches.GRPC_FORKS`."""
    global _relay
    _relay = Relay()
    if (kind := _exporter_class()) is None or not grpc_start.runs_without_fork_handlers():
        return
    kind._export, kind.shutdown = _relayed, lambda *_, **__: None
    grpc = sys.modules["grpc"]
    for name in grpc_start.OPENERS:
        setattr(grpc, name, functools.partial(_open_with_warning, getattr(grpc, name)))


def _exporter_class() -> Any:
    return getattr(sys.modules.get(grpc_start.EXPORTERS), "OTLPExporterMixin", None)


def _relayed(exporter: Any, data: Any) -> Any:
    return _relay.export(exporter, data)


def _open_with_warning(open_channel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    warn_once(f"gRPC may crash in a process forked from one that exports over it; {_REMEDY}")
    return open_channel(*args, **kwargs)
