"""The instrumentor for JAX."""

from __future__ import annotations

from typing import ClassVar

from otel_train._internal.hooks.instrumentor import Instrumentor

__all__ = ["JaxInstrumentor"]


class JaxInstrumentor(Instrumentor):
    """Watches functions that are jitted from here on, optax's updates and Orbax's checkpoints."""

    _PROBES: ClassVar = {
        "jax": "jit.JitProbe",
        "optax": "optax.OptaxProbe",
        "orbax.checkpoint": "orbax.OrbaxProbe",
        "orbax.checkpoint.experimental.v1": "orbax.SecondApiProbe",
    }
