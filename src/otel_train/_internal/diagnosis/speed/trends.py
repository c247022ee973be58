"""Checks for a job whose steps have become slower, and for one that goes on compiling."""

from __future__ import annotations

import numpy as np

from otel_train._internal.core.speed import trends
from otel_train._internal.core.speed.trends import Amounts, Pace, Slowdown, Span
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.speed import hot_lines
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.records.windows import COLUMNS
from otel_train._internal.schema import catalog, phases, thresholds
from otel_train._internal.util.wording import counted, duration, share, short_duration

_PEERS = "peer_wait"
_PACE_COLUMNS = [COLUMNS.index(name) for name in ("until", "steps", "seconds", "cpu_wait", "compilation")]
_SHOWN_REASONS = 3
_ADVICE = {
    "data": "Look at the storage, and at what the loader has begun to read.",
    "compilation": "Find what has begun to change from call to call. TORCH_LOGS=recompiles shows it.",
    "other": "Look at what the loop has begun to do, and for a list or a file that grows with the steps.",
    _PEERS: "Look at the network, and at the other ranks' own work.",
}
_ON_DEVICE = "Look for a throttled or shared device, and for a graph or a cache that grows with the steps."


def slowed_down(run: RecordedRun) -> Finding | None:
    rank = run.lead
    if trends.sharpest_rise(*(rank.windows.column(name).tolist() for name in ("steps", "seconds"))) is None:
        return None  # the usual case, which needs none of the rest
    columns = (np.nan_to_num(rank.column(name)).tolist() for name in Amounts._fields)
    if (slow := trends.slowdown(_paces(rank), list(map(Amounts, *columns)))) is None:
        return None
    before, after = (short_duration(each.step_seconds) for each in (slow.before, slow.after))
    step, how = rank.start_step + slow.first, "bit by bit from" if slow.is_gradual else "at"
    evidence = [f"A step took {before} before that, and now takes {after}"]
    if slow.more_work > 1.05:
        evidence.append(f"Each step also has {share(slow.more_work - 1)} more work, which is allowed for")
    earlier, later = (_by_phase(rank, each) for each in (slow.before, slow.after))
    phase = max(later, key=lambda name: later[name] - earlier[name])
    is_clear = later[phase] - earlier[phase] > (slow.after.step_seconds - slow.before.step_seconds) / 2
    if is_clear := is_clear and _has_phases(rank):
        named = "The wait for other ranks" if phase == _PEERS else f"Phase {phase}"
        evidence.append(f"{named} grew from {short_duration(earlier[phase])} to {short_duration(later[phase])}")
    if line := _line_that_grew(rank, slow):
        evidence.append(f"The line that grew most is {line[0]}, by {short_duration(line[1])} a step")
    return Finding(
        f"Slowed down {how} about step {step:,}",
        evidence,
        _ADVICE.get(phase, _ON_DEVICE) if is_clear else "Look at what changed on the machines at that time.",
        step=step,
        phase=phase if is_clear and phase != _PEERS else None,
        location=line[0] if line else None,
        gain=slow.gain,
    )


def why_slowdown_is_unchecked(run: RecordedRun) -> str | None:
    return None if trends.is_long_enough(_paces(run.lead)) else "it is too short to show a change of speed"


def compile_bound(run: RecordedRun) -> Finding | None:
    shares = {rank: trends.compiling_share(_paces(rank)) or 0.0 for rank in run.ranks if _compiled(rank)}
    if not any(shares.values()):
        return None
    rank = max(shares, key=shares.__getitem__)
    reasons = (rank.reading.recompilations if rank.reading else None) or {}
    evidence = [f"Compiling has taken {duration(_compiled(rank))}"]
    evidence[0] += f", with {counted(sum(reasons.values()), 'recompilation')}" * bool(reasons)
    evidence += [f"{counted(count, 'time')} for: {why}" for why, count in list(reasons.items())[:_SHOWN_REASONS]]
    advice = "Pad the inputs to a few shapes, pass changing numbers as tensors, and compile each function only once."
    headline = f"Compile-bound: {share(shares[rank])} of a step goes to compiling"
    return Finding(headline, evidence, advice, phase="compilation", gain=shares[rank])


def why_compilation_is_unchecked(run: RecordedRun) -> str | None:
    lead = run.lead
    is_timed = lead.reading is not None and lead.reading.recompilations is not None
    if not is_timed or (lead.info(catalog.FRAMEWORK) == "keras" and not _compiled(lead)):
        return "its compilation, if it has any, was not timed"
    return None if len(lead.windows) >= 2 * thresholds.COMPILE_BOUND_MIN_WINDOWS else "it has too few steps"


def _compiled(rank: Rank) -> float:
    return float(rank.latest._asdict()["compilation"])


def _paces(rank: Rank) -> list[Pace]:
    until, steps, *seconds = np.nan_to_num(rank.windows.rows[:, _PACE_COLUMNS]).T
    return list(map(Pace, until.astype(int).tolist(), steps.astype(int).tolist(), *(each.tolist() for each in seconds)))


def _has_phases(rank: Rank) -> bool:
    """With no time in a backward pass, the device's work is in `other`."""
    return not (rank.reading and rank.reading.accelerated) or rank.latest.backward > 0


def _by_phase(rank: Rank, span: Span) -> dict[str, float]:
    """Seconds of a step."""
    windows = rank.windows.between(span.since, span.until)
    seconds = {name: float(np.nansum(windows.column(name))) for name in (*phases.IN_STEP, _PEERS)}
    seconds["other"] = max(0.0, float(windows.column("seconds").sum()) - sum(seconds.values()))
    return {name: each / max(1.0, float(windows.column("steps").sum())) for name, each in seconds.items()}


def _line_that_grew(rank: Rank, slow: Slowdown) -> tuple[str, float] | None:
    """Only one that accounts for much of the loss. The earlier steps may be too few to have been sampled."""
    earlier, later = (hot_lines.of_rank(rank, each.since * (each is slow.after), each.until) for each in slow[1:3])
    scale = slow.before.step_seconds / slow.after.step_seconds
    is_known = hot_lines.sampled(rank, 0, slow.before.until).seconds >= thresholds.HOT_LINES_MIN_SECONDS
    if (found := hot_lines.most_above(later, earlier if is_known else [], scale)) is None:
        return None
    grown = found[1] if is_known else found[1] - scale  # it can't have had more than the whole step
    return (str(found[0]), min(found[1], 1 - scale) * slow.after.step_seconds) if grown > (1 - scale) / 3 else None
