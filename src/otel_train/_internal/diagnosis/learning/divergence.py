"""Checks whether the loss has left its course, or it or a watched value has become non-finite."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from otel_train._internal.core.health.course import Course
from otel_train._internal.core.learning.origins import NOWHERE, Beginning, listed_samples, rerun_in_words
from otel_train._internal.diagnosis.findings import Finding, Origin, blame, rank_and_host
from otel_train._internal.diagnosis.learning.lead_up import lead_up
from otel_train._internal.records import provenance
from otel_train._internal.records.curves import curve_of
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, curve_names
from otel_train._internal.schema.record_format import Event, Rise
from otel_train._internal.util.wording import counted, sentence

_ADVICE = "Lower the learning rate or clip gradients, and look at the batches just before that step."
_BY_SOURCE: dict[str | None, str] = {
    "input": "Look at those samples and at how they are prepared, and repair or skip them.",
    "activation": "Keep that operator's input in its range, as with clamp() or a small epsilon.",
    "gradient": "Look there for an operator with no derivative at 0, such as sqrt or norm, or for an overflow.",
    "weight": "Look at how those weights were made or loaded, and at the optimizer's epsilon in half precision.",
}


class Onset(NamedTuple):
    step: int
    in_loss: bool  # and not in a watched value
    is_finite: bool


def diverged(run: RecordedRun) -> Finding | None:
    rises = _rises(run, "diverged")
    if nonfinite := run.events(catalog.NONFINITE_EVENT):
        rank, event = nonfinite[0]
        name, value = event.attributes.get(catalog.SCALAR_NAME), event.attributes.get(catalog.NONFINITE_VALUE)
        first = list(dict.fromkeys(each for each, other in nonfinite if other.step == event.step))
        rise = rises[0][1] if rises and rises[0][1].step < event.step else None
        when = f" at step {event.step:,}" * bool(rise)
        evidence = [f"{name or 'The loss'} was {value}{when} on {rank_and_host(*first)}"]
        if steps := rank.value(catalog.NONFINITE_STEPS):
            now = "it is still not finite" if rank.latest.loss is None else f"it is back at {rank.latest.loss:.4g}"
            evidence.append(f"{counted(int(steps), 'step')} had no finite loss; {now}")
        if rise is not None:  # so the rank that overflowed first is no more at fault than the others
            began = _beginning(event)._replace(samples=_samples_of_spike(rank, rise.step), are_at_fault=False)
            evidence = [_left(rise), *lead_up(run, rise.step, event.step), *evidence, *_of_the_nan(_beginning(event))]
            return _finding([rank] * (run.world_size == 1), rank, rise.step, evidence + _of_the_rise(began), began)
        # In a pipeline only the last stage has a loss, wherever it went wrong.
        is_own = name is None and len(first) < sum(map(has_loss, run.ranks)) and all(map(has_loss, run.ranks))
        began = _beginning(event)
        advice = _BY_SOURCE.get(began.source)
        evidence += [*map(sentence, began.in_words()), *lead_up(run, event.step, event.step)]
        if name is None and began.source is None and rank.reading and rank.reading.accelerated:
            advice = sentence(rerun_in_words(event.step)) + "."
        return _finding(first if is_own or run.world_size == 1 else [], rank, event.step, evidence, began, advice)
    if rises:
        rank, rise = rises[0]
        now = "" if rank.latest.loss is None else f", and is now {rank.latest.loss:.4g}"
        began = Beginning(samples=_samples_of_spike(rank, rise.step))
        evidence = [_left(rise) + now, *lead_up(run, rise.step, run.step), *_of_the_rise(began)]
        return _finding([rank] * (run.world_size == 1), rank, rise.step, evidence, began)
    for rank in run.ranks:
        if poisoned := rank.nonfinite_save:
            evidence = ["The checkpoint saved at that step has NaN in its weights"]
            return _finding([rank] * (run.world_size == 1), rank, poisoned.step_number, evidence, NOWHERE)
    return None


def why_unchecked(run: RecordedRun) -> str | None:
    if unseen := why_loss_is_unseen(run):
        return unseen
    if rises := _rises(run, "diverged", "sudden", "passing"):
        rise = rises[0][1]
        return f"its loss has risen from about {rise.usual:.4g} since step {rise.step:,}, and may yet come back"
    return None


def why_loss_is_unseen(run: RecordedRun) -> str | None:
    if not any(map(has_loss, run.ranks)):
        return "its loss was not seen"
    return "the loss of its latest steps was not seen" if "loss" in provenance.withdrawn(run) else None


def onset(run: RecordedRun) -> Onset | None:
    """From where on no save can be trusted."""
    found = [Onset(rise.step, True, True) for _, rise in _rises(run, "diverged", "sudden")[:1]]
    for _, event in run.events(catalog.NONFINITE_EVENT)[:1]:
        found.append(Onset(event.step, catalog.SCALAR_NAME not in event.attributes, False))
    return min(found, default=None)


def has_loss(rank: Rank) -> bool:
    return bool(rank.info(catalog.filled(catalog.SOURCE, "loss")))


def _rises(run: RecordedRun, *kinds: str) -> list[tuple[Rank, Rise]]:
    """The earliest first. Ranks train one model, so a rise that most of them lack is in their data."""
    ranks = [rank for rank in run.ranks if has_loss(rank) and rank.reading]
    judged = {rank: rank.reading.rise for rank in ranks if rank.reading and rank.reading.judges_loss}
    if ranks and not judged:
        judged = {ranks[0]: _from_the_curve(run, ranks[0])}
    found = [(rank, rise) for rank, rise in judged.items() if rise is not None and rise.kind in kinds]
    return sorted(found, key=lambda pair: pair[1].step) if 2 * len(found) >= len(judged) else []


def _from_the_curve(run: RecordedRun, rank: Rank) -> Rise | None:
    """A record of an earlier release has no judgement, so the losses that it has kept get the same rule."""
    if rank.latest not in rank.rise_by_progress:
        course, curve, rise = Course(), curve_of(run, curve_names.LOSS), None
        course.measures_progress = not getattr(rank.latest, "rollout", 0)
        if curve is not None:
            for step, loss, work in zip(curve.steps, curve.values, _samples_in_steps(rank, curve.steps), strict=True):
                if np.isnan(loss):
                    break
                course.add(int(step), float(loss), float(work))
            rise = course.rise(ends_in_nan=bool(run.events(catalog.NONFINITE_EVENT)))
        rank.rise_by_progress = {rank.latest: rise and Rise(*rise)}
    return rank.rise_by_progress[rank.latest]


def _samples_in_steps(rank: Rank, steps: np.ndarray) -> np.ndarray:
    ends, samples = rank.column("step"), rank.column("samples")
    is_known = (np.diff(ends) > 0) & (np.diff(samples) > 0)
    if not is_known.any():
        return np.ones(len(steps))
    return np.asarray(np.interp(steps, ends[1:][is_known], np.diff(samples)[is_known] / np.diff(ends)[is_known]))


def _left(rise: Rise) -> str:
    return f"The loss began to rise at step {rise.step:,}, from a level of about {rise.usual:.4g}"


def _beginning(event: Event) -> Beginning:
    def text(name: str) -> str | None:
        return found if type(found := event.attributes.get(name)) is str else None

    after, at_fault = text(catalog.ORIGIN_AFTER), listed_samples(text(catalog.ORIGIN_SAMPLES))
    samples = at_fault or listed_samples(text(catalog.BATCH_SAMPLES))
    place = text(catalog.ORIGIN_SOURCE), after or text(catalog.ORIGIN_MODULE), text(catalog.ORIGIN_OPERATION)
    return Beginning(*place, bool(after), samples, bool(at_fault))


def _samples_of_spike(rank: Rank, step: int) -> list[int] | None:
    """Where a rise began with one. The batch of the later NaN is as innocent as any other."""
    return next((_beginning(each).samples for each in rank.events(catalog.SPIKE_EVENT) if each.step == step), None)


def _of_the_nan(began: Beginning) -> list[str]:
    return [f"When the loss turned non-finite, {each}" for each in began._replace(samples=None).in_words()]


def _of_the_rise(began: Beginning) -> list[str]:
    return [f"The rise began with a spike; {each}" for each in Beginning(samples=began.samples).in_words()]


def _finding(
    culprits: list[Rank], seen_on: Rank, step: int, evidence: list[str], began: Beginning, advice: str | None = None
) -> Finding:
    origin = Origin(began.source, began.module, began.operation, began.samples)
    where = {"rank": seen_on.number, "host": seen_on.header.host, "step": step, "origin": origin}
    return blame(culprits, f"Diverged at step {step:,}", evidence, advice or _ADVICE, **where)
