"""Gives every `fit` the callback, for a script that has not added it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from otel_train._internal.adapters.keras.probe import KerasProbe
from otel_train.adapter import FrameworkProbe


class CallbackProbe(FrameworkProbe):
    name = "watching Keras"

    def install(self) -> None:
        if probe := KerasProbe.of(self.module):
            probe.watches_all = True
            self._undo.append(probe.remove)
            self.surround(self.module.callbacks.CallbackList, "on_train_begin", _with_callback)


@contextlib.contextmanager
def _with_callback(given: dict[str, Any]) -> Iterator[None]:
    # Imported late: the import of the callback's module may be what is importing the framework.
    from otel_train.instrumentation.keras.callback import TelemetryCallback

    listed = given["self"]
    fitting = getattr(listed, "model", None) is not None and "epochs" in (listed.params or ())
    if fitting and not any(isinstance(each, TelemetryCallback) for each in listed.callbacks):
        listed.callbacks.append(callback := TelemetryCallback())
        callback.set_model(listed.model)
        callback.set_params(listed.params)
    yield
