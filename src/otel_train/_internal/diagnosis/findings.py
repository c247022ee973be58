"""What the report says of a run."""

from __future__ import annotations

from dataclasses import dataclass

from otel_train._internal.records.ranks import Rank


@dataclass(frozen=True)
class Finding:
    """The fields are keys of `--json`, and so are public."""

    kind: str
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


def tone(finding: Finding) -> str:
    if finding.kind == "healthy":
        return "good"
    return "bad" if finding.kind in ("out_of_memory", "diverged", "stalled", "failed", "killed") else "slow"


def place_of(rank: Rank) -> str:
    return f"rank {rank.number} ({rank.header.host})"
