"""What `init` says about the next run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from otel_train._internal.core.facts import Attribute, Parameter
from otel_train._internal.schema.settings import Settings, from_environment

Providers: TypeAlias = tuple[Any, Any, Any]  # tracer, meter, logger


@dataclass(frozen=True)
class RunOptions:
    settings: dict[str, Any] = field(default_factory=dict)  # these outrank the environment's
    start_step: int | None = None
    rank: int | None = None
    world_size: int | None = None
    parameters: Parameter | None = None
    hyperparameters: dict[str, Attribute] = field(default_factory=dict)
    profiler: Any = None
    providers: Providers = (None, None, None)

    def all_settings(self) -> tuple[Settings, list[str]]:
        """With the complaints about the environment's."""
        found, complaints = from_environment(os.environ)
        return replace(found, **self.settings), complaints
