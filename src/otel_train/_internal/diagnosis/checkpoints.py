"""Finds the checkpoint that a recorded run should be resumed from."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from otel_train._internal.core.saves.files import SavedFiles
from otel_train._internal.core.saves.worth import started_from, to_resume_from, weights_among
from otel_train._internal.diagnosis.learning.divergence import onset
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint
from otel_train._internal.util.wording import counted

MAX_TRIED = 200


class Resumption(NamedTuple):
    path: str | None  # absolute, and there now
    step: int | None
    evidence: str


def resumption(run: RecordedRun) -> Resumption:
    saves = _saves(run)
    bad_step, in_loss, is_finite = onset(run) or (None, True, False)
    rose_at, nan_at = (bad_step, None) if is_finite else (None, bad_step)
    after_an_update, accepted = in_loss and run.lead.info(catalog.FRAMEWORK) is not None, weights_among(saves)
    good = to_resume_from(saves, nan_at, rose_at, after_an_update)
    files, doubtful, unseen = SavedFiles(run.working_folder), maybe_overwritten(run, saves), None
    for at in good[: -MAX_TRIED - 1 : -1]:
        save = saves[at]
        if save.stamp is None and save.path in doubtful:
            continue
        later = later_than(saves, at)
        if (path := files.place_of(save, later)) is not None:
            return Resumption(path, save.step_number, _found(run, save, path, bad_step))
        place = files.absolute(save.path)
        is_hidden = place is None or not os.path.isdir(os.path.dirname(place))
        if unseen is None and is_hidden and not any(save.path and each.path == save.path for each in later):
            unseen = save
    if unseen is not None:
        where = f"{unseen.path} can't be found from here" if unseen.path else "its path is not known"
        return Resumption(
            None, unseen.step_number, f"The last good save was at step {unseen.step_number:,}, but {where}"
        )
    evidence = _none_left(run, [each for each in saves if each.holds_weights is accepted], bad_step)
    if (load := _loaded(run)) is None or load.path is None or load.holds_weights is False:
        return Resumption(None, None, evidence)
    path = files.place_of(load, saves)
    evidence += f". Before its first step the run loaded {path or load.path}" + ", which is no longer there" * (
        not path
    )
    return Resumption(path if load.holds_weights else None, None, evidence)


def later_than(saves: list[Checkpoint], at: int) -> list[Checkpoint]:
    """Other ranks' parts of the same checkpoint do not replace it."""
    return [each for each in saves[at + 1 :] if each.step_number > saves[at].step_number or each.error]


def _found(run: RecordedRun, save: Checkpoint, path: str, bad_step: int | None) -> str:
    if bad_step is not None:
        doubt = "; its weights were not checked, and may be the cause" * (
            save.step_number + 1 == bad_step and not save.finite
        )
        return f"The last good checkpoint is {path}, from step {save.step_number:,}{doubt}"
    lost = counted(max(0, run.step - save.step_number), "step")
    return f"The last checkpoint is {path}, from step {save.step_number:,}, with {lost} after it"


def _none_left(run: RecordedRun, saves: list[Checkpoint], bad_step: int | None) -> str:
    if any(bad_step is None or each.step_number < bad_step for each in saves):
        return "No good checkpoint is left: the saves failed, hold bad weights, or have been deleted or overwritten"
    if run.saved_step and not run.saves():
        return f"The last checkpoint is from step {run.saved_step:,}; the record does not have its path"
    return "No save of a checkpoint was seen" + " before it" * (bad_step is not None)


def _saves(run: RecordedRun) -> list[Checkpoint]:
    own = run.saves()
    named = () if any(each.stamp for each in own) else _named_by_events(run)
    known = [replace(each, holds_weights=weights_among(own)) for each in (*_resumed_from(run), *named)]
    return sorted([*known, *own], key=lambda each: each.step_number)


def maybe_overwritten(run: RecordedRun, saves: list[Checkpoint]) -> set[str]:
    """The record leaves out saves past its size budget. Those may have used a path that the run keeps reusing."""
    if not saves or run.saved_step <= saves[-1].step_number:
        return set()
    uses = Counter(path for path, _ in {(each.path, each.step_number) for each in saves})
    return {path for path, count in uses.items() if path is not None and count > 1}


def _loaded(run: RecordedRun) -> Checkpoint | None:
    return started_from([each for each in run.lead.checkpoints if each.operation == "load"], run.lead.start_step)


def _resumed_from(run: RecordedRun) -> Iterator[Checkpoint]:
    if (step := run.lead.start_step) and (load := _loaded(run)):
        yield Checkpoint(0, 0, step_number=step, path=load.path, stamp=load.stamp)


def _named_by_events(run: RecordedRun) -> Iterator[Checkpoint]:
    """A non-finite event names the last good checkpoint, whose own line the record may have left out."""
    for _, event in run.events(catalog.NONFINITE_EVENT):
        step, path = event.attributes.get(catalog.CHECKPOINT_STEP), event.attributes.get(catalog.PATH)
        if type(step) is int and 0 <= step <= event.step and type(path) is str:
            yield Checkpoint(0, 0, step_number=step, path=path)
