"""Gives every Trainer the callback, for a script that has not added it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from otel_train._internal.adapters.transformers.trainer import TrainerProbe, callback_of
from otel_train.adapter import FrameworkProbe


class CallbackProbe(FrameworkProbe):
    name = "watching the Trainer"

    def install(self) -> None:
        if probe := TrainerProbe.of(self.module):
            self._undo.append(probe.remove)
            # Around that probe's own wrapper of `train`, which looks for the callback.
            self.surround(self.module.Trainer, "train", _with_callback)


@contextlib.contextmanager
def _with_callback(given: dict[str, Any]) -> Iterator[None]:
    """Only during the call, so that the trainer's list stays as the script made it."""
    # Imported late: the import of the callback's module may be what is importing the framework.
    from otel_train.instrumentation.transformers.callback import TelemetryCallback

    trainer = given["self"]
    if callback_of(trainer) is not None:
        yield
        return
    trainer.callback_handler.callbacks.append(callback := TelemetryCallback())
    try:
        yield
    finally:
        trainer.remove_callback(callback)
