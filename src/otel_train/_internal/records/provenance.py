"""Where a recorded run's figures came from, and which were withdrawn."""

from __future__ import annotations

from otel_train._internal.core.figures.mfu import IMPOSSIBLE, is_impossible
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog


def sources(run: RecordedRun) -> dict[str, str]:
    return _by_figure(run, catalog.SOURCE)


def withdrawn(run: RecordedRun) -> dict[str, str]:
    """The reason for each figure that failed a check on any rank."""
    found = _by_figure(run, catalog.WITHDRAWN)
    readings = [rank.reading for rank in run.ranks if rank.reading]
    if any(is_impossible(each.throughput.flops, each.peak_flops) for each in readings):  # not noted in older records
        found["mfu"] = IMPOSSIBLE
    return found


def _by_figure(run: RecordedRun, template: str) -> dict[str, str]:
    """From the lowest rank that has each."""
    prefix = catalog.filled(template, "")
    attributes = (each for rank in reversed(run.ranks) if rank.reading for each in rank.reading.info.items())
    return {name.removeprefix(prefix): str(value) for name, value in attributes if name.startswith(prefix)}
