"""The instrumentor for Stable-Baselines3."""

from __future__ import annotations

from typing import ClassVar

from otel_train.adapter import Instrumentor

__all__ = ["StableBaselines3Instrumentor"]


class StableBaselines3Instrumentor(Instrumentor):
    """Marks its rollouts, evaluations and saves. The PyTorch hooks see its steps."""

    probes: ClassVar = {"stable_baselines3": "otel_train._internal.adapters.stable_baselines3.probe:AlgorithmProbe"}
