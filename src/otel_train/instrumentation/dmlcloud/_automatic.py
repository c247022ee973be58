"""Gives every pipeline the callback, for a script that has not added it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from otel_train.adapter import FrameworkProbe


class CallbackProbe(FrameworkProbe):
    name = "watching dmlcloud"

    def install(self) -> None:
        self.surround(self.module.Pipeline, "run", _with_callback)


@contextlib.contextmanager
def _with_callback(given: dict[str, Any]) -> Iterator[None]:
    # Imported late: the import of the callback's module may be what is importing the framework.
    from otel_train.instrumentation.dmlcloud.callback import TelemetryCallback, callback_of

    if callback_of(given["self"]) is None:
        given["self"].add_callback(TelemetryCallback())
    yield
