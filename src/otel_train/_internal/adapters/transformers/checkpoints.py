"""Saves that write several files are one checkpoint."""

from __future__ import annotations

from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.instrumentor import FrameworkProbe


class PretrainedProbe(FrameworkProbe):
    name = "watching save_pretrained"

    def install(self) -> None:
        self.surround(self.module.PreTrainedModel, "save_pretrained", checkpoint_files.at("save", "save_directory"))


class AccelerateProbe(FrameworkProbe):
    """Its loop is the script's own, which the PyTorch hooks see."""

    name = "watching Accelerate"

    def install(self) -> None:
        accelerator = self.module.Accelerator
        self.surround(accelerator, "save_state", checkpoint_files.at("save", "output_dir"))
        self.surround(accelerator, "save_model", checkpoint_files.at("save", "save_directory"))
        self.surround(accelerator, "load_state", checkpoint_files.at("load", "input_dir"))
