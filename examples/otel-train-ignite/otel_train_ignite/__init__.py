"""PyTorch Ignite for otel-train. `opentelemetry-instrument` imports this module in every process, so it stays small."""

from typing import ClassVar

from otel_train.adapter import Instrumentor


class IgniteInstrumentor(Instrumentor):
    probes: ClassVar = {"ignite": "otel_train_ignite.probe:IgniteProbe"}
