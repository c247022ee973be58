"""Model FLOPs utilisation, for a live run and for its record alike."""

from __future__ import annotations

from typing import Any, TypeVar

_Rate = TypeVar("_Rate", bound=Any)  # a number, or an array of them


def mfu(flops_per_second: _Rate | None, peak: float | None) -> _Rate | None:
    """`peak` is the FLOP/s of all the rank's devices together. One below 1 comes from a damaged record."""
    return None if flops_per_second is None or peak is None or peak < 1 else flops_per_second / peak
