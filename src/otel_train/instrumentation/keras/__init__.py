"""The instrumentor and the callback for Keras 3."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor, lazy_callback

if TYPE_CHECKING:
    from otel_train.instrumentation.keras.callback import TelemetryCallback

__all__ = ["KerasInstrumentor", "TelemetryCallback"]
__getattr__ = lazy_callback(__name__)


class KerasInstrumentor(Instrumentor):
    """Watches every Keras model, on any back end."""

    _PROBES: ClassVar = {"keras": "probe.KerasProbe"}
