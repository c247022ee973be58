"""The instrumentor for JAX."""

from __future__ import annotations

from typing import ClassVar

from otel_train.adapter import Instrumentor

__all__ = ["JaxInstrumentor"]


class JaxInstrumentor(Instrumentor):
    """Watches functions that are jitted from here on, optax's updates and Orbax's checkpoints."""

    probes: ClassVar = {
        "jax": "otel_train._internal.adapters.jax.jit:JitProbe",
        "optax": "otel_train._internal.adapters.jax.optax:OptaxProbe",
        "orbax.checkpoint": "otel_train._internal.adapters.jax.orbax:OrbaxProbe",
        "orbax.checkpoint.experimental.v1": "otel_train._internal.adapters.jax.orbax:SecondApiProbe",
    }
