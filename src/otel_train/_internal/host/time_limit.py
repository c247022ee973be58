"""When the scheduler will end the job."""

from __future__ import annotations

import time
from collections.abc import Mapping

_UNLIMITED_SECONDS = 360 * 86_400  # Slurm gives a job with no limit a year


def seconds_to_limit(environ: Mapping[str, str]) -> float | None:
    """None if the end is past: the job is still here, so its limit has been extended."""
    end, start = (_moment(environ.get(f"SLURM_JOB_{name}_TIME", "")) for name in ("END", "START"))
    now = time.time()
    if end is None or end <= now or end - (start or now) > _UNLIMITED_SECONDS:
        return None
    return end - now


def _moment(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and len(text) < 20 else None
