"""What Keras's callbacks can't see: each step's own loss, exceptions, evaluations and checkpoints."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from otel_train._internal.hooks.probe import Arguments
from otel_train.adapter import Fit, FrameworkProbe, checkpoint, evaluation, ignored


class KerasProbe(FrameworkProbe):
    name = "watching Keras"
    watches_all = False  # every model, and not only those that were given the callback

    def install(self) -> None:
        keras, model = self.module, self.module.Model
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self.surround(model, "make_train_function", self._making_steps)
        self.surround(model, "fit", _ending_with_error)
        self.surround(model, "_symbolic_build", lambda _: ignored())  # its model call is no evaluation
        self.surround(model, "evaluate", lambda _: evaluation())
        for owners, name in (model, "save"), (model, "save_weights"), ([keras.saving, keras.models], "save_model"):
            self.surround(owners, name, lambda given: checkpoint(given["filepath"]))
        for owners, name in (model, "load_weights"), ([keras.saving, keras.models], "load_model"):
            self.surround(owners, name, lambda given: checkpoint(given["filepath"], "load"))

    def watch(self, model: Any) -> None:
        from otel_train._internal.adapters.keras.steps import TrainFunction

        self._watched.add(model)
        if getattr(model, "train_function", None) is not None and not isinstance(model.train_function, TrainFunction):
            model.train_function = TrainFunction(model, lambda: self.on)

    @contextlib.contextmanager
    def _making_steps(self, given: Arguments) -> Iterator[None]:
        from otel_train._internal.adapters.keras.steps import with_own_loss

        model = given["self"]
        if not (self.watches_all or model in self._watched) or (
            model.train_function is not None and not given["force"]
        ):
            yield
            return
        with with_own_loss(model):
            yield
        self.watch(model)


@contextlib.contextmanager
def _ending_with_error(_: Arguments) -> Iterator[None]:
    outer = Fit.current()
    try:
        yield
    except BaseException as error:
        if (fit := Fit.current()) is not None and fit is not outer:
            fit.end(error)
        raise
