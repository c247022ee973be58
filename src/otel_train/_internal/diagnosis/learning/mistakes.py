"""The silent mistakes that the ranks have found, and those that show only between ranks or between attempts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from otel_train._internal.core.learning.resuming import losses
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.curves import curve_of
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog, curve_names, mistakes
from otel_train._internal.schema.record_format import Mistake
from otel_train._internal.schema.settings import variable
from otel_train._internal.schema.thresholds import FIRST_BATCHES

_NEEDS_AN_OPTIMIZER = "it needs a PyTorch optimizer over the model's own weights"
_NEEDS = {
    mistakes.UNTRAINED: "it needs 20 steps of a PyTorch model whose own weights its optimizer holds",
    mistakes.NOT_CLEARED: "it needs a PyTorch optimizer, and calls of backward() between its updates",
    mistakes.WRONG_MODE: "no call of a PyTorch model was seen",
    mistakes.DUPLICATE_DATA: "no DataLoader was seen",
}


def found(kind: str, run: RecordedRun) -> Finding | None:
    """One finding has all the causes of its kind. The first gives the headline."""
    if is_skipped(kind, run):
        return None
    by_cause: dict[str, dict[Rank, Mistake]] = {}
    for rank, each in (*_between_records(kind, run), *standing(kind, run)):
        by_cause.setdefault(each.headline, {}).setdefault(rank, each)
    if not by_cause:
        return None
    firsts = [next(iter(ranks.values())) for ranks in by_cause.values()]
    ranks = list(dict.fromkeys(rank for each in by_cause.values() for rank in each))
    # The ranks run one script. Those of a pipeline differ by design, so it helps to know which have the mistake.
    named = ranks if len(ranks) < len(run.ranks) and kind == mistakes.UNTRAINED else []
    headline = firsts[0].headline + (f", on {rank_and_host(*named)}" if named else "")
    location = next((each.location for each in firsts if each.location), None)
    evidence = [each.evidence for each in firsts] + [f"See {location}"] * bool(location)
    advice = " ".join(dict.fromkeys(each.advice for each in firsts))
    return blame([], headline, evidence, advice, step=min(each.step for each in firsts), location=location)


def standing(kind: str, run: RecordedRun) -> Iterator[tuple[Rank, Mistake]]:
    for rank in run.ranks:
        yield from ((rank, each) for each in (rank.reading.mistakes if rank.reading else ()) if each.kind == kind)


def is_skipped(kind: str, run: RecordedRun) -> bool:
    return run.lead.reading is not None and kind in run.lead.reading.skipped_checks


def why_unchecked(kind: str, run: RecordedRun) -> str | None:
    if is_skipped(kind, run):
        return f"{variable('skip_checks')} has switched it off"
    lists = [rank.reading.checked for rank in run.ranks if rank.reading]
    if lists and all(each is None for each in lists):
        return "an earlier release wrote the record"
    if kind == mistakes.DUPLICATE_DATA and run.world_size > 1:
        is_compared = sum(rank.digests.among_ranks is not None for rank in run.ranks) > 1
        return None if is_compared else "it needs data-parallel ranks, and 9 steps with changing batches"
    if not any(kind in each for each in lists if each):
        return _NEEDS.get(kind, _NEEDS_AN_OPTIMIZER)
    if kind == mistakes.BAD_RESUME:
        return _why_resume_is_unchecked(run)
    return None


def _why_resume_is_unchecked(run: RecordedRun) -> str | None:
    restored = run.lead.reading and run.lead.reading.restored
    if run.resumes is None:
        is_resumed = run.lead.start_step or (restored and restored.anything)
        return "the attempt that it resumes was not found" if is_resumed else "it is not a resume"
    return (
        None if _first_inputs(run.lead, run.resumes[0].lead) else "its data can't be compared with the attempt before"
    )


def _between_records(kind: str, run: RecordedRun) -> Iterator[tuple[Rank, Mistake]]:
    if kind == mistakes.DUPLICATE_DATA:
        yield from _on_several_ranks(run)
    elif kind == mistakes.BAD_RESUME and run.resumes is not None:
        for cause, evidence in _lost_since(run, *run.resumes):
            location = restored.location if run.lead.reading and (restored := run.lead.reading.restored) else None
            yield run.lead, Mistake(kind, run.lead.start_step + 1, cause.headline, evidence, cause.advice, location)


def _on_several_ranks(run: RecordedRun) -> Iterator[tuple[Rank, Mistake]]:
    alike: defaultdict[str | None, list[Rank]] = defaultdict(list)
    for rank in run.ranks:
        alike[rank.digests.among_ranks].append(rank)
    if groups := [ranks for digest, ranks in alike.items() if digest and len(ranks) > 1]:
        cause, first, more = mistakes.SAME_ON_RANKS, groups[0][0], len(groups) - 1
        evidence = (
            f"The models of {ranks_in_words(groups[0])} had the same inputs in each of the first {FIRST_BATCHES} steps"
        )
        evidence += f", and so did {more:,} more of the groups of ranks" * bool(more)
        told = (each.location for _, each in standing(cause.kind, run) if each.headline == cause.headline)
        yield first, Mistake(cause.kind, first.start_step + 1, cause.headline, evidence, cause.advice, next(told, None))


def _lost_since(run: RecordedRun, earlier: RecordedRun, step: int) -> Iterator[tuple[mistakes.Cause, str]]:
    """`step`: that of the save."""
    now, before = run.lead, earlier.lead
    if now.reading is None or (restored := now.reading.restored) is None or step <= before.start_step:
        return
    if not (restored.anything or now.start_step > now.numbering.shift or _is_set_up_alike(now, before)):
        return  # a fine-tuning from the weights of a run that was stopped
    saved_rate = restored.loaded_rate
    if saved_rate is None and (rates := curve_of(earlier, curve_names.LEARNING_RATE)) is not None:
        saved_rate = float(rates.values[abs(rates.steps - step - 1).argmin()])
    yield from losses(restored, saved_rate, is_own_file=True)
    pairs, done = _first_inputs(now, before), step - before.start_step
    if len(set(pairs)) > 1 and all(own == other for own, other in pairs) and not _ends_an_epoch(done, now, before):
        evidence = f"It resumes after step {step:,}, with the batches that the attempt before it began with"
        yield mistakes.PLACE_LOST, evidence


def _ends_an_epoch(steps: int, now: Rank, before: Rank) -> bool:
    """A new epoch may well begin with the batches of the first. A trainer's epochs have no loader's length."""
    lengths = [each.reading.epoch_steps for each in (now, before) if each.reading and each.reading.epoch_steps]
    length = lengths[0] if lengths else max((e.steps for e in before.logged().epochs if not e.error), default=0)
    return bool(length) and not steps % length


def _is_set_up_alike(now: Rank, before: Rank) -> bool:
    def set_up(rank: Rank) -> list[object]:
        own = [(name, value) for name, value in rank.hyperparameters.items() if name.startswith("optimizer.")]
        return [*own, rank.info(catalog.TRAINABLE_PARAMETERS)]

    return set_up(now) == set_up(before)


def _first_inputs(now: Rank, before: Rank) -> list[tuple[str, str]]:
    own, other = now.digests, before.digests
    steps = range(1, FIRST_BATCHES + 1) if own.key == other.key else ()
    return [(own.inputs[step], other.inputs[step]) for step in steps if step in own.inputs and step in other.inputs]
