"""The instrumentor and the callback for Transformers and Accelerate."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor, lazy_callback

if TYPE_CHECKING:
    from otel_train.instrumentation.transformers.callback import TelemetryCallback

__all__ = ["TelemetryCallback", "TransformersInstrumentor"]
__getattr__ = lazy_callback(__name__)


class TransformersInstrumentor(Instrumentor):
    """Watches every Trainer, and the checkpoints of Transformers and Accelerate."""

    _PROBES: ClassVar = {
        "transformers.trainer": "trainer.TrainerProbe",
        "transformers.modeling_utils": "checkpoints.PretrainedProbe",
        "accelerate.accelerator": "checkpoints.AccelerateProbe",
    }
