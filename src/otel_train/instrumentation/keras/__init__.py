"""The instrumentor and the callback for Keras 3."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import lazy_callback
from otel_train.adapter import Instrumentor

if TYPE_CHECKING:
    from otel_train.instrumentation.keras.callback import TelemetryCallback

__all__ = ["KerasInstrumentor", "TelemetryCallback"]
__getattr__ = lazy_callback(__name__)


class KerasInstrumentor(Instrumentor):
    """Watches every Keras model, on any back end."""

    probes: ClassVar = {"keras": f"{__name__}._automatic:CallbackProbe"}
