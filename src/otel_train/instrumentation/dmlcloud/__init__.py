"""The instrumentor and the callback for dmlcloud."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otel_train._internal.hooks.instrumentor import lazy_callback
from otel_train.adapter import Instrumentor

if TYPE_CHECKING:
    from otel_train.instrumentation.dmlcloud.callback import TelemetryCallback

__all__ = ["DmlcloudInstrumentor", "TelemetryCallback"]
__getattr__ = lazy_callback(__name__)


class DmlcloudInstrumentor(Instrumentor):
    """Watches every dmlcloud pipeline."""

    probes: ClassVar = {"dmlcloud": f"{__name__}._automatic:CallbackProbe"}
