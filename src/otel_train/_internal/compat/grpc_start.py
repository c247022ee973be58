"""When gRPC starts, and whether it has fork handlers. It reads that switch once, with its first channel.

The handlers restart gRPC's threads in every forked child. If an export was waiting on the collector just then, they
crash the child, and a DataLoader's dead worker ends the training. So a process that trains goes without them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from wrapt import register_post_import_hook

from otel_train._internal.util import background

EXPORTERS = "opentelemetry.exporter.otlp.proto.grpc.exporter"
OPENERS = "insecure_channel", "secure_channel"
_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"

_first_channel: list[Any] = []  # never connected; it keeps gRPC running


class _DeferredChannel:
    """Opens with the first export."""

    def __init__(self, open_channel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._open = functools.partial(open_channel, *args, **kwargs)
        self._channel: Any = None
        self._lock = background.lock()

    def unary_unary(self, *method: Any, **encoding: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._opened().unary_unary(*method, **encoding)(*args, **kwargs)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def _opened(self) -> Any:
        with self._lock, background.signals_blocked():
            self._channel = self._channel or self._open()
        return self._channel


@contextlib.contextmanager
def channels_deferred() -> Iterator[None]:
    """OTLP exporters that are made inside do not start gRPC."""
    with contextlib.ExitStack() as undoing:
        inside = [True]
        undoing.callback(inside.clear)  # an import hook can't be withdrawn

        def defer(exporters: Any) -> None:
            for name in OPENERS if inside else ():
                if (open_channel := getattr(exporters, name, None)) is not None:
                    undoing.callback(setattr, exporters, name, open_channel)
                    setattr(exporters, name, functools.partial(_DeferredChannel, open_channel))

        register_post_import_hook(defer, EXPORTERS)
        yield


def start_without_fork_handlers() -> bool:
    """False where it is too late, since something else has started gRPC. The user's own choice is left alone."""
    if _first_channel or _SWITCH in os.environ:
        return True
    if "grpc._channel" in sys.modules or "grpc._server" in sys.modules:
        return False
    import grpc
    import psutil

    threads = psutil.Process().num_threads()
    os.environ[_SWITCH] = "0"
    try:
        with background.signals_blocked():
            channel = grpc.insecure_channel("localhost")
    finally:
        del os.environ[_SWITCH]  # the script's subprocesses keep their handlers
    if psutil.Process().num_threads() > threads:  # or `grpc.aio` had it running already
        _first_channel.append(channel)
    return bool(_first_channel)


def runs_without_fork_handlers() -> bool:
    return bool(_first_channel) or (os.environ.get(_SWITCH) == "0" and "grpc._channel" in sys.modules)
