"""The instrumentor and the callback for Transformers and Accelerate."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import lazy_callback
from otel_train.adapter import Instrumentor

if TYPE_CHECKING:
    from otel_train.instrumentation.transformers.callback import TelemetryCallback

__all__ = ["TelemetryCallback", "TransformersInstrumentor"]
__getattr__ = lazy_callback(__name__)


class TransformersInstrumentor(Instrumentor):
    """Watches every Trainer, and the checkpoints of Transformers and Accelerate."""

    probes: ClassVar = {
        "transformers.trainer": f"{__name__}._automatic:CallbackProbe",
        "transformers.modeling_utils": "otel_train._internal.adapters.transformers.checkpoints:PretrainedProbe",
        "accelerate.accelerator": "otel_train._internal.adapters.transformers.checkpoints:AccelerateProbe",
        "trl.trainer.grpo_trainer": "otel_train._internal.adapters.transformers.trl:RolloutProbe",
        "trl.trainer.rloo_trainer": "otel_train._internal.adapters.transformers.trl:RolloutProbe",
    }
