"""The instrumentor for experiment trackers."""

from __future__ import annotations

from typing import ClassVar

from otel_train.adapter import Instrumentor

__all__ = ["TrackersInstrumentor"]


class TrackersInstrumentor(Instrumentor):
    """Reports the numbers that a script sends to TensorBoard, Weights & Biases or MLflow."""

    probes: ClassVar = {
        "torch.utils.tensorboard.writer": "otel_train._internal.adapters.trackers.probes:SummaryWriterProbe",
        "tensorboardX.writer": "otel_train._internal.adapters.trackers.probes:SummaryWriterProbe",
        "tensorflow": "otel_train._internal.adapters.trackers.probes:TensorFlowProbe",
        "wandb.sdk.wandb_run": "otel_train._internal.adapters.trackers.probes:WandbProbe",
        "mlflow.tracking.client": "otel_train._internal.adapters.trackers.probes:MlflowProbe",
    }
