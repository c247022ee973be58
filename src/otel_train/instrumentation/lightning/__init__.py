"""The instrumentor and the callback for Lightning."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import lazy_callback
from otel_train.adapter import Instrumentor

if TYPE_CHECKING:
    from otel_train.instrumentation.lightning.callback import TelemetryCallback

__all__ = ["LightningInstrumentor", "TelemetryCallback"]
__getattr__ = lazy_callback(__name__)


class LightningInstrumentor(Instrumentor):
    """Watches every Lightning trainer and Fabric, under either package's name."""

    probes: ClassVar = {
        "lightning.pytorch": f"{__name__}._automatic:CallbackProbe",
        "pytorch_lightning": f"{__name__}._automatic:CallbackProbe",
        "lightning.fabric": "otel_train._internal.adapters.lightning.probes:FabricProbe",
        "lightning_fabric": "otel_train._internal.adapters.lightning.probes:FabricProbe",
    }
