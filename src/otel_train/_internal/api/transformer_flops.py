"""The usual formula for a transformer's FLOPs, from appendix B of the PaLM paper (arXiv 2204.02311)."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from otel_train._internal.schema import settings


@dataclass(frozen=True, kw_only=True)
class TransformerFlops:
    """A dense transformer's FLOPs for each token. Give it to `init` as `flops_per_token`.

    Args:
        parameters: The model's parameters. For a mixture of experts, only those active for one token.
        rematerialization: The share of the forward pass that is run again in the backward pass; True is all of it.
            That work counts in `training.hfu`, and never in MFU.
    """

    parameters: float
    layers: int
    heads: int
    head_size: int
    sequence_length: int
    rematerialization: float = 0.0

    def __post_init__(self) -> None:
        for name in "parameters", "layers", "heads", "head_size", "sequence_length":
            value = getattr(self, name)
            if (count := settings.checked_argument(name, value, settings.COUNT, "TransformerFlops")) is None:
                kind = TypeError if value is None else ValueError
                raise kind(f"otel_train.TransformerFlops({name}={value!r}): expected {settings.COUNT.accepted}")
            object.__setattr__(self, name, count)
        share = self.rematerialization
        if not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
            raise ValueError(f"otel_train.TransformerFlops(rematerialization={share!r}): expected a share from 0 to 1")

    @property
    def model(self) -> float:
        """For one token, forward and backward."""
        return 6.0 * self.parameters + 12.0 * self.layers * self.heads * self.head_size * self.sequence_length

    @property
    def hardware(self) -> float:
        """For one token, including what is recomputed."""
        return self.model * (1 + float(self.rematerialization) / 3)
