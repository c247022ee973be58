"""What each remedy is worth in the rest of the run. Gains overlap, so they don't add up."""

from __future__ import annotations

from dataclasses import replace

from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.speed.slowness import mean_steps
from otel_train._internal.records.overview import overview
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.util.wording import duration, money, share

_ALMOST_ALL = 0.9  # of the steps: a rank's last ones may be missing from the windows that all ranks have


def largest_first(findings: list[Finding], run: RecordedRun) -> list[Finding]:
    """Those with a gain are priced, and change places among themselves."""
    ordered = iter(sorted((each for each in findings if each.gain is not None), key=lambda each: -(each.gain or 0.0)))
    return [each if each.gain is None else _priced(next(ordered), run) for each in findings]


def _priced(finding: Finding, run: RecordedRun) -> Finding:
    gain, figures = finding.gain or 0.0, overview(run)
    words = f"A fix would save about {share(gain)} of the steps' time"
    is_over = finding.last_step is not None and run.step - finding.last_step > (1 - _ALMOST_ALL) * figures.steps
    if is_over or not figures.remaining_seconds:
        return replace(
            finding, evidence=[*finding.evidence, f"It cost {share(gain)} of the steps' time" if is_over else words]
        )
    # The time that is left holds evaluations and checkpoints too.
    means = [] if finding.phase == "checkpoint" else mean_steps(run)
    in_steps = min((each.seconds / (each.seconds + each.paused) for each in means), default=1.0)
    seconds = gain * in_steps * figures.remaining_seconds
    cost = None if figures.price_per_hour is None else seconds / 3600 * figures.price_per_hour
    words += f": {duration(seconds)}" + ("" if cost is None else f" and {money(cost, figures.currency or '')}")
    evidence = [*finding.evidence, f"{words} in the rest of the run"]
    return replace(finding, evidence=evidence, gain_seconds=seconds, gain_cost=cost)
