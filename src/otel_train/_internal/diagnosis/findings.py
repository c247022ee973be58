"""What a check returns when it finds something."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from otel_train._internal.records.ranks import Rank


@dataclass(frozen=True)
class Finding:
    """The fields are keys of `--json`, so they can't be renamed."""

    kind: str = field(default="", kw_only=True)  # filled in from the check's row in `VERDICTS`
    headline: str
    evidence: list[str]
    advice: str | None = None
    step: int | None = None
    rank: int | None = None
    host: str | None = None
    phase: str | None = None
    location: str | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None


def blame(rank: Rank, headline: str, evidence: list[str], advice: str | None, **details: Any) -> Finding:
    """A finding that names one rank, and its host, as the cause."""
    return Finding(headline, evidence, advice, rank=rank.number, host=rank.header.host, **details)


def rank_and_host(rank: Rank) -> str:
    return f"rank {rank.number} ({rank.header.host})"
