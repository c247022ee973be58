"""What Lightning's callbacks can't see: where a checkpoint begins, and the tuner's searches."""

from __future__ import annotations

import contextlib
import importlib
from contextlib import AbstractContextManager

from otel_train._internal.hooks.probe import Arguments
from otel_train.adapter import FrameworkProbe, checkpoint, ignored


class TrainerProbe(FrameworkProbe):
    name = "watching Lightning"

    def install(self) -> None:
        package = self.module
        self.surround(package.Trainer, "save_checkpoint", self._saving)
        self.surround(package.plugins.TorchCheckpointIO, "save_checkpoint", lambda given: checkpoint(given["path"]))
        for module, search in ("lr_finder", "_lr_find"), ("batch_size_finder", "_scale_batch_size"):
            self.surround(
                importlib.import_module(f"{package.__name__}.callbacks.{module}"), search, lambda _: ignored()
            )

    def _saving(self, given: Arguments) -> AbstractContextManager[None]:
        if isinstance(getattr(given["self"].strategy, "_checkpoint_io", None), self.module.plugins.AsyncCheckpointIO):
            return contextlib.nullcontext()  # the file is written later, on another thread
        return checkpoint(given["filepath"])


class FabricProbe(FrameworkProbe):
    """Only checkpoints: the script writes the loop, and the PyTorch hooks see it."""

    name = "watching Fabric"

    def install(self) -> None:
        self.surround(self.module.Fabric, "save", lambda given: checkpoint(given["path"]))
        self.surround(self.module.Fabric, "load", lambda given: checkpoint(given["path"], "load"))
