"""Model FLOPs utilisation, for a live run and for its record alike."""

from __future__ import annotations

IMPOSSIBLE = "it came out over 100%, so the peak or the FLOPs are wrong"


def mfu(flops_per_second: float | None, peak: float | None) -> float | None:
    """`peak` is the FLOP/s of all the rank's devices together. One below 1 comes from a damaged record."""
    if flops_per_second is None or peak is None or peak < 1 or is_impossible(flops_per_second, peak):
        return None
    return flops_per_second / peak


def is_impossible(flops_per_second: float | None, peak: float | None) -> bool:
    return flops_per_second is not None and peak is not None and flops_per_second > peak
