"""Finds the checkpoint that a recorded run should be resumed from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from otel_train._internal.core.good_saves import good_saves
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint


def last_good_checkpoint(run: RecordedRun, before: int) -> Checkpoint | None:
    """The latest save from before that step that succeeded and has not been overwritten."""
    known = sorted([*_named_by_events(run), *run.checkpoints()], key=lambda each: each.step_number)
    maybe_overwritten: set[str] = set()
    # The record leaves out saves past its size budget. Those may have used a path that the run keeps reusing.
    if known and run.saved_step > known[-1].step_number and run.saved_step >= before:
        uses = Counter(path for path, _ in {(each.path, each.step_number) for each in known})
        maybe_overwritten = {path for path, count in uses.items() if path is not None and count > 1}
    saves = [*_resumed_from(run), *(each for each in known if each.operation == "save")]
    good = good_saves(saves, lambda save: save.step_number >= before or save.path in maybe_overwritten)
    return good[-1] if good else None


def path_and_step(checkpoint: Checkpoint) -> str:
    return f"{f'{checkpoint.path}, ' if checkpoint.path else ''}from step {checkpoint.step_number:,}"


def _resumed_from(run: RecordedRun) -> Iterator[Checkpoint]:
    step = run.lead.start_step
    loads = [each for each in run.lead.checkpoints if each.operation == "load" and each.step_number <= step]
    if step and loads:
        yield Checkpoint(0, 0, step_number=step, path=loads[-1].path)


def _named_by_events(run: RecordedRun) -> Iterator[Checkpoint]:
    """A non-finite event names the last good checkpoint, whose own line the record may have left out."""
    for _, event in run.events(catalog.NONFINITE_EVENT):
        step, path = event.attributes.get(catalog.CHECKPOINT_STEP), event.attributes.get(catalog.PATH)
        if type(step) is int and 0 <= step <= event.step and type(path) is str:
            yield Checkpoint(0, 0, step_number=step, path=path)
