"""Dense peaks by exact device name. A device that is not in the table has none."""

from __future__ import annotations

import csv
import functools
from pathlib import Path

COMPUTE_TYPES = ("fp32", "tf32", "fp16", "bf16")


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    lines = Path(__file__).with_name("peaks.csv").read_text(encoding="utf-8").splitlines()
    return {row["device"]: row for row in csv.DictReader(lines)}


def peak_flops(device: str, compute_type: str) -> float | None:
    teraflops = _table().get(device, {}).get(compute_type)
    return float(teraflops) * 1e12 if teraflops else None
