"""The callback for Keras. It has no `on_train_batch_end`, since Keras would wait for the device to call it."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import keras

from otel_train._internal.adapters.keras.probe import KerasProbe
from otel_train._internal.adapters.keras.steps import EpochMean, KerasFit
from otel_train._internal.hooks.model_size import count_parameters
from otel_train._internal.runtime import runs
from otel_train.adapter import Fit, FitCallback, guarded, log


class TelemetryCallback(FitCallback, keras.callbacks.Callback):
    """Reports `fit`, on any back end."""

    fit: KerasFit | None = None

    @guarded
    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if probe := KerasProbe.of(keras):
            probe.watch(model)

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        model, under_way = self.model, Fit.current()
        # A second callback of ours in the same list must not report the fit again.
        reported = isinstance(under_way, KerasFit) and under_way.params is self.params
        if KerasProbe.of(keras) and not reported:
            settings = {"epochs": self.params.get("epochs"), "optimizer": _settings_of(model.optimizer)}
            self.fit = KerasFit("keras", model=model, hyperparameters=settings, parameters=count_parameters(model))
            self.fit.params, self._first_epoch = self.params, True

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if (fit := self.fit) is not None:
            fit.steps_left = steps = self.params.get("steps")
            fit.epoch_mean = EpochMean()
            if self._first_epoch and (steps or not epoch):
                fit.resumed(epoch * (steps or 0))
            self._first_epoch = False
            fit.enter("epoch")
            epochs = self.params.get("epochs")
            fit.plan(epochs=epochs and epochs - epoch, epoch_steps=steps)

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.fit:
            log({name: value for name, value in (logs or {}).items() if name != "loss"}, "last")
            self.fit.leave("epoch")
            self._stopped_short = epoch + 1 < (self.params.get("epochs") or 0) or bool(self.fit.steps_left)

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        if self.fit:
            self.fit.enter("evaluation")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        runs.emit.alive(perf_counter())

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        if self.fit:
            self.fit.leave("evaluation")

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        stopped = self.fit and self.model.stop_training and getattr(self, "_stopped_short", False)
        # Keras does not say which callback stopped it.
        self.end_fit(reason="early_stopping" if stopped else None)


def _settings_of(optimizer: Any) -> dict[str, Any]:
    """Not `get_config`, which reads the learning rate from the device."""
    names = ("weight_decay", "momentum", "beta_1", "beta_2", "epsilon", "clipnorm", "global_clipnorm")
    return {"name": type(optimizer).__name__, **{name: getattr(optimizer, name, None) for name in names}}
