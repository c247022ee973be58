"""Which phase accounts for one run's being slower than another."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.records.arithmetic import mean
from otel_train._internal.records.ranks import NO_PROGRESS
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import phases

_PHASES = *phases.IN_STEP, "stalled", "other"
_LEAST_SLOWDOWN = 0.03
_MAIN_SHARE, _LEAST_SHARE = 0.5, 0.15


class Difference(NamedTuple):
    shares: dict[str, float]  # of the difference in time, the largest first. Over 1 where others make up for some

    @property
    def phase(self) -> str | None:
        return next((phase for phase, share in self.shares.items() if share >= _MAIN_SHARE), None)


def main_difference(run: RecordedRun, baseline: RecordedRun, slowdown: float | None) -> Difference | None:
    """`slowdown` is for the same work, which may take another number of steps. Under 0, the phase that is quicker."""
    if slowdown is None or abs(slowdown) < _LEAST_SLOWDOWN:
        return None
    own, other = _shares(run), _shares(baseline)
    if own is None or other is None or bool(own["backward"]) != bool(other["backward"]):
        return None  # time that one run could not split is all `other`
    explained = {phase: (own[phase] * (1 + slowdown) - other[phase]) / slowdown for phase in _PHASES}
    large = {phase: share for phase, share in explained.items() if share >= _LEAST_SHARE}
    if not own["backward"]:
        large.pop("other", None)
    return Difference(dict(sorted(large.items(), key=lambda pair: -pair[1])))


def _shares(run: RecordedRun) -> dict[str, float] | None:
    """Of the steps' time after warm-up, as the mean of the ranks."""
    by_rank = []
    for rank in run.ranks:
        first, last = rank.after_warm_up, rank.latest
        if first is None or first.steps == last.steps:  # a run so short that its first line came at its end
            first = NO_PROGRESS
        seconds = {phase: max(0.0, getattr(last, phase) - getattr(first, phase)) for phase in _PHASES}
        if not (whole := sum(seconds.values())):
            return None
        by_rank.append({phase: each / whole for phase, each in seconds.items()})
    return {phase: mean([each[phase] for each in by_rank]) or 0.0 for phase in _PHASES}
