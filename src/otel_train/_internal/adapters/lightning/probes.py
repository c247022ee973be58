"""What Lightning's callbacks can't do: join a trainer, time a checkpoint, and tell a tuner's search from training."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.runtime import ignored


class TrainerProbe(FrameworkProbe):
    name = "watching Lightning"

    def install(self) -> None:
        package = self.module
        self.surround(package.Trainer, "_run", self._with_callback)
        self.surround(package.Trainer, "save_checkpoint", self._saving)
        self.surround(package.plugins.TorchCheckpointIO, "save_checkpoint", checkpoint_files.at("save", "path"))
        for module, search in ("lr_finder", "_lr_find"), ("batch_size_finder", "_scale_batch_size"):
            self.surround(
                importlib.import_module(f"{package.__name__}.callbacks.{module}"), search, lambda _: ignored()
            )

    @contextlib.contextmanager
    def _with_callback(self, given: Arguments) -> Iterator[None]:
        """Only for the length of the call, so that the trainer's own list stays as the script made it."""
        from otel_train.instrumentation.lightning.callback import TelemetryCallback

        trainer = given["self"]
        if not self.automatic or any(isinstance(each, TelemetryCallback) for each in trainer.callbacks):
            yield
            return
        callback = TelemetryCallback()
        # Checkpoints come last.
        trainer.callbacks.insert(len(trainer.callbacks) - len(trainer.checkpoint_callbacks), callback)
        try:
            yield
        except BaseException as error:
            callback._end_fit(None if type(error).__name__ == "_TunerExitException" else error)
            raise
        finally:
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not callback]

    def _saving(self, given: Arguments) -> AbstractContextManager[None]:
        if isinstance(getattr(given["self"].strategy, "_checkpoint_io", None), self.module.plugins.AsyncCheckpointIO):
            return contextlib.nullcontext()  # the file is written later, on another thread
        return checkpoint_files.recorded("save", given["filepath"])


class FabricProbe(FrameworkProbe):
    """Its loop is the script's own, which the PyTorch hooks see."""

    name = "watching Fabric"

    def install(self) -> None:
        for operation in ("save", "load"):
            self.surround(self.module.Fabric, operation, checkpoint_files.at(operation, "path"))
