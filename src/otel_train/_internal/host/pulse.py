"""Asks a rank on this machine whether it is making progress, by a way that needs no disk."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from otel_train._internal.host.presence import this_process
from otel_train._internal.util import background

_ANSWER_SECONDS = 5.0
_HUNG, _NOT_HUNG = b"y", b"n"
_socket: Any = importlib.import_module("_socket")  # gevent leaves it alone


def answer(has_hung: Callable[[], bool]) -> None:
    """From now on, on a thread of its own. It reads nothing from whoever asks."""
    if (process := this_process()) is None:
        return
    listener = _socket.socket(socket.AF_UNIX)
    listener.settimeout(None)
    listener.bind(_address(process))
    listener.listen()

    def serve() -> None:
        with contextlib.suppress(OSError):  # the script has closed our descriptors
            while True:
                with contextlib.suppress(ConnectionError), open(listener._accept()[0], "wb") as asker:
                    asker.write(_HUNG if has_hung() else _NOT_HUNG)

    background.start(serve, "otel-train-pulse")


def has_hung(process: tuple[str, int, float]) -> bool:
    """It says so, or it is frozen or holds the GIL and so says nothing. False where it can't be asked."""
    with socket.socket(socket.AF_UNIX) as asking:
        asking.settimeout(_ANSWER_SECONDS)
        try:
            asking.connect(_address(process))
            return asking.recv(1) == _HUNG
        except (TimeoutError, BlockingIOError):  # the second: earlier questions are still waiting
            return True
        except OSError:
            return False


def _address(process: tuple[str, int, float]) -> str:
    name = f"otel-train-{process[1]}-{process[0]}"
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
