"""The instrumentor for experiment trackers."""

from __future__ import annotations

from typing import ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor

__all__ = ["TrackersInstrumentor"]


class TrackersInstrumentor(Instrumentor):
    """Reports the numbers that a script sends to TensorBoard, Weights & Biases or MLflow."""

    _PROBES: ClassVar = {
        "torch.utils.tensorboard.writer": "probes.SummaryWriterProbe",
        "tensorboardX.writer": "probes.SummaryWriterProbe",
        "tensorflow": "probes.TensorFlowProbe",
        "wandb.sdk.wandb_run": "probes.WandbProbe",
        "mlflow.tracking.client": "probes.MlflowProbe",
    }
