"""The script's lines that take a rank's time, over the run or over a part of it."""

from __future__ import annotations

from otel_train._internal.core.speed import lines
from otel_train._internal.core.speed.lines import HotLine, Place, Stretch
from otel_train._internal.records.ranks import Rank
from otel_train._internal.schema import phases


def of_rank(rank: Rank, since: int = 0, until: float = float("inf")) -> list[HotLine]:
    """In the steps between those counts."""
    on_device = None
    if rank.reading is not None and rank.reading.accelerated:
        windows = rank.windows.between(since, until)
        on_device = {phase: float(windows.column(phase).sum()) for phase in phases.IN_STEP}
        on_device["backward"] += (windows.total("peer_wait") or (0.0,))[0]
        on_device["other"] = max(0.0, float(windows.column("seconds").sum()) - sum(on_device.values()))
    return lines.hot_lines(sampled(rank, since, until), on_device)


def sampled(rank: Rank, since: int = 0, until: float = float("inf")) -> Stretch:
    total, before = Stretch(), 0
    for line in rank.sampled.all():
        if before >= since and line.until <= until:
            total.add(Stretch(line.until, line.seconds, {Place(*each[:4]): each[4] for each in line.places}))
        before = line.until
    return total


def most_above(slow: list[HotLine], usual: list[HotLine], scale: float = 1.0) -> tuple[Place, float] | None:
    """The line whose share exceeds its usual one most, and by how much. `scale`: a usual step over a slow one."""
    shares = dict(usual)
    excesses = ((place, part - shares.get(place, 0.0) * scale) for place, part in slow)
    return max(excesses, key=lambda each: each[1], default=None)
