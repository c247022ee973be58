"""Reports each save of Transformers and Accelerate as one checkpoint, however many files it writes."""

from __future__ import annotations

from otel_train.adapter import FrameworkProbe, checkpoint


class PretrainedProbe(FrameworkProbe):
    name = "watching save_pretrained"

    def install(self) -> None:
        model = self.module.PreTrainedModel
        self.surround(model, "save_pretrained", lambda given: checkpoint(given["save_directory"]))


class AccelerateProbe(FrameworkProbe):
    """Only checkpoints: the script writes the loop, and the PyTorch hooks see it."""

    name = "watching Accelerate"

    def install(self) -> None:
        accelerator = self.module.Accelerator
        self.surround(accelerator, "save_state", lambda given: checkpoint(given["output_dir"]))
        self.surround(accelerator, "save_model", lambda given: checkpoint(given["save_directory"]))
        self.surround(accelerator, "load_state", lambda given: checkpoint(given["input_dir"], "load"))
