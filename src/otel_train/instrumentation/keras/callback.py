"""The callback for Keras. It has no hook for a batch's end, for which Keras would wait for the device."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import keras

from otel_train._internal.adapters.keras.probe import KerasProbe
from otel_train._internal.adapters.keras.steps import KerasFit
from otel_train._internal.core.facts import FitPlan, Trainer
from otel_train._internal.core.intervals import Epoch, Evaluation
from otel_train._internal.hooks.fit import FitCallback, current, guarded, log_scalars
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.hooks.model_size import count_parameters
from otel_train._internal.runtime import runs


class TelemetryCallback(FitCallback, keras.callbacks.Callback):
    """Reports `fit`, on any back end."""

    _fit: KerasFit | None = None

    @guarded
    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if probe := KerasProbe.of(keras):
            probe.watch(model)

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        model, under_way = self.model, current.fit
        twin = isinstance(under_way, KerasFit) and under_way.params is self.params  # another of ours is in the list
        if KerasProbe.of(keras) and not twin:
            settings = {"epochs": self.params.get("epochs"), "optimizer": _settings_of(model.optimizer)}
            self._fit = KerasFit(Trainer("keras", None, flatten(settings), count_parameters(model)), model)
            self._fit.params, self._first_epoch = self.params, True

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if (fit := self._fit) is not None:
            fit.steps_left = steps = self.params.get("steps")
            fit.spoilt = []
            if self._first_epoch and (steps or not epoch):
                fit.resumed(epoch * (steps or 0))
            self._first_epoch = False
            fit.begin(Epoch)
            epochs = self.params.get("epochs")
            fit.plan(FitPlan(None, epochs and epochs - epoch, steps))

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            log_scalars({name: value for name, value in (logs or {}).items() if name != "loss"}, "last")
            self._fit.leave(Epoch)
            self._stopped_short = epoch + 1 < (self.params.get("epochs") or 0) or bool(self._fit.steps_left)

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        if self._fit:
            self._fit.begin(Evaluation)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        runs.emit.alive(perf_counter())

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        if self._fit:
            self._fit.leave(Evaluation)

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        stopped = self._fit and self.model.stop_training and getattr(self, "_stopped_short", False)
        # Keras does not say which callback has asked.
        self._end_fit(reason="early_stopping" if stopped else None)


def _settings_of(optimizer: Any) -> dict[str, Any]:
    """Not `get_config`, which reads the learning rate from the device."""
    names = ("weight_decay", "momentum", "beta_1", "beta_2", "epsilon", "clipnorm", "global_clipnorm")
    return {"name": type(optimizer).__name__, **{name: getattr(optimizer, name, None) for name in names}}
