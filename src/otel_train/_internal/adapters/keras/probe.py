"""The changes to Keras: the callback for every `fit`, steps from `train_function`, evaluations and checkpoints."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.fit import current
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.hooks.scopes import evaluating
from otel_train._internal.runtime import ignored


class KerasProbe(FrameworkProbe):
    name = "watching Keras"

    def install(self) -> None:
        keras, model = self.module, self.module.Model
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self.surround(model, "make_train_function", self._making_steps)
        self.surround(model, "fit", _ending_with_error)
        self.surround(keras.callbacks.CallbackList, "on_train_begin", self._joining)
        self.surround(model, "_symbolic_build", lambda _: ignored())  # its model call is no evaluation
        self.surround(model, "evaluate", lambda _: evaluating())
        for name, operation in ("save", "save"), ("save_weights", "save"), ("load_weights", "load"):
            self.surround(model, name, checkpoint_files.at(operation, "filepath"))
        for name, operation in ("save_model", "save"), ("load_model", "load"):
            self.surround([keras.saving, keras.models], name, checkpoint_files.at(operation, "filepath"))

    def watch(self, model: Any) -> None:
        from otel_train._internal.adapters.keras.steps import TrainFunction

        self._watched.add(model)
        if getattr(model, "train_function", None) is not None and not isinstance(model.train_function, TrainFunction):
            model.train_function = TrainFunction(model, lambda: self.on)

    @contextlib.contextmanager
    def _making_steps(self, given: Arguments) -> Iterator[None]:
        from otel_train._internal.adapters.keras.steps import with_own_loss

        model = given["self"]
        if not (self.automatic or model in self._watched) or (model.train_function is not None and not given["force"]):
            yield
            return
        with with_own_loss(model):
            yield
        self.watch(model)

    @contextlib.contextmanager
    def _joining(self, given: Arguments) -> Iterator[None]:
        from otel_train.instrumentation.keras.callback import TelemetryCallback

        listed = given["self"]
        fitting = getattr(listed, "model", None) is not None and "epochs" in (listed.params or ())
        if self.automatic and fitting and not any(isinstance(each, TelemetryCallback) for each in listed.callbacks):
            listed.callbacks.append(callback := TelemetryCallback())
            callback.set_model(listed.model)
            callback.set_params(listed.params)
        yield


@contextlib.contextmanager
def _ending_with_error(_: Arguments) -> Iterator[None]:
    outer = current.fit
    try:
        yield
    except BaseException as error:
        if current.fit is not outer and current.fit is not None:
            current.fit.end(error)
        raise
