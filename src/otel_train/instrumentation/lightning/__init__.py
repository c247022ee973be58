"""The instrumentor and the callback for Lightning."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor, lazy_callback

if TYPE_CHECKING:
    from otel_train.instrumentation.lightning.callback import TelemetryCallback

__all__ = ["LightningInstrumentor", "TelemetryCallback"]
__getattr__ = lazy_callback(__name__)


class LightningInstrumentor(Instrumentor):
    """Watches every Lightning trainer and Fabric, under either package's name."""

    _PROBES: ClassVar = {
        "lightning.pytorch": "probes.TrainerProbe",
        "pytorch_lightning": "probes.TrainerProbe",
        "lightning.fabric": "probes.FabricProbe",
        "lightning_fabric": "probes.FabricProbe",
    }
