"""The instrumentor for Ray Train."""

from __future__ import annotations

from typing import ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor

__all__ = ["RayTrainInstrumentor"]


class RayTrainInstrumentor(Instrumentor):
    """For the driver: has the workers of every Ray trainer report."""

    _PROBES: ClassVar = {
        "ray.train.v2.api.data_parallel_trainer": "driver.DriverProbe",
        "ray.train.base_trainer": "driver.OldTrainerProbe",
    }
