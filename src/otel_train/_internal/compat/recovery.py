"""Has the OTLP exporters try again promptly while the process is exiting.

They offer no setting for this, so it reaches into them, and does nothing where they are built otherwise.
"""

from __future__ import annotations

import threading
import time
from typing import Any

from otel_train._internal.compat import patches
from otel_train._internal.compat.parts import parts_of

_HURRIED_SECONDS = 0.3


class _Backoff(threading.Event):
    """The event on which an exporter waits between its tries."""

    hurried = False

    def wait(self, timeout: float | None = None) -> bool:
        until = time.monotonic() + (timeout or 0.0)
        while not super().wait(min(_HURRIED_SECONDS, until - time.monotonic())):
            if self.hurried or time.monotonic() >= until:
                return False
        return True


class Recovery:
    def __init__(self, provider: Any) -> None:
        self._backoffs: list[_Backoff] = []
        for part in parts_of(provider):
            if not type(part).__module__.startswith("opentelemetry.exporter.otlp."):
                continue
            for name in ("_shutdown_in_progress", "_shutdown_event"):
                if isinstance(event := vars(part).get(name), threading.Event) and not event.is_set():
                    self._backoffs.append(_Backoff())
                    patches.SDK_RETRIES.replace(part, name, self._backoffs[-1])

    def hurry(self) -> None:
        """Shorten the waits between retries, since the process is exiting."""
        for backoff in self._backoffs:
            backoff.hurried = True
