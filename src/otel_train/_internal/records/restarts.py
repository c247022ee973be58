"""Finds the runs that resume one another, which the report shows as one job."""

from __future__ import annotations

import functools
from pathlib import PurePosixPath
from typing import NamedTuple

from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint

_PROMPT_RESTART_SECONDS = 900.0  # with no job id, a restart must follow within this time
_UNRECORDED_SECONDS = 5.0  # of training that a killed run's record may lack
_STEP_TOLERANCE = 0.02  # an optimizer does not count the updates that a gradient scaler skips


class Link(NamedTuple):
    files: RunFiles
    resumed_at: int  # the step at which it took over, as the run before numbered it


class _Run:
    """A run as its first rank saw it. The rest of the record is read only if its checkpoints are needed."""

    def __init__(self, files: RunFiles) -> None:
        self.files, self.header = files, files.header
        self.rank = Rank(files.paths[0], "latest")
        self.started, self.ended, self.size = self.rank.started, self.rank.ended, self.rank.info(catalog.PARAMETERS)
        self.unfinished = self.rank.state not in ("completed", "unknown")
        self.start_step = self.rank.start_step
        self.before: _Run | None = None
        self.after: _Run | None = None
        self.source: tuple[_Run, int] | None = None  # the run whose checkpoint it began from, and that step
        self.resumed_at = 0

    @functools.cached_property
    def saves(self) -> list[Checkpoint]:
        return [each for each in Rank(self.files.paths[0]).checkpoints if each.operation == "save" and not each.error]

    @functools.cached_property
    def loaded(self) -> list[str]:
        known = Rank(self.files.paths[0], "ends").checkpoints
        first = (each for each in known if each.step_number <= self.start_step and not each.error)
        return [each.path for each in first if each.operation == "load" and each.path]

    def could_precede(self, later: _Run) -> bool:
        is_alike = self.size == later.size or self.size is None or later.size is None
        return is_alike and self.ended <= later.started + CLOCK_SKEW_SECONDS


def job_of(files: RunFiles, runs: list[RunFiles]) -> list[Link]:
    """The runs of this run's job, in order. `runs` are all those in its folder, oldest first."""
    seen: list[_Run] = []
    has_unfinished = False
    for each in (each for each in runs if each.header.name == files.header.name):
        try:
            run = _Run(each)
            if has_unfinished or run.start_step:  # or it is just the next trial of a sweep
                _join(run, [other for other in reversed(seen) if other.could_precede(run)])
            seen.append(run)
            has_unfinished = has_unfinished or run.unfinished
        except RecordError:  # an unreadable run must not spoil the report of another
            continue
    current = next((each for each in seen if each.header == files.header), None)
    if current is None:
        return [Link(files, 0)]
    while current.before is not None:
        current = current.before
    links = [Link(current.files, 0)]
    while (current := current.after) is not None:
        links.append(Link(current.files, current.resumed_at))
    return links


def _join(run: _Run, earlier: list[_Run]) -> None:
    """Links a run to the one that it continues, if any. `earlier` has the latest first."""
    run.source = _by_path(run, earlier) or _by_step(run, earlier)
    if run.source is not None:
        before, run.resumed_at = run.source
        # Runs in between may have begun from the same checkpoint, and died before they saved another.
        while (following := before.after) is not None:
            if not (following.unfinished and following in earlier):
                return  # a branch of its own, as in a sweep from one checkpoint
            if following.source == run.source:
                run.resumed_at = following.start_step
            before = following
    elif (restarted := next((each for each in earlier if _was_restarted_as(each, run)), None)) is not None:
        before, run.resumed_at = restarted, run.start_step
    else:
        return
    run.before, before.after = before, run


def _by_path(run: _Run, earlier: list[_Run]) -> tuple[_Run, int] | None:
    """The run that saved the checkpoint which this one loaded, and the step of that save."""
    for other in earlier if run.loaded else ():
        for save in reversed(other.saves):
            if save.path and any(_is_within(path, save.path) or _is_within(save.path, path) for path in run.loaded):
                # Loading a finished run's weights and counting from step 0 is a new job, such as a fine-tune.
                fits = _is_near(run.start_step, save.step_number) if run.start_step else other.unfinished
                return (other, save.step_number) if fits else None
    return None


def _by_step(run: _Run, earlier: list[_Run]) -> tuple[_Run, int] | None:
    """The same, by step number: for a checkpoint that was renamed, or whose save or load was not seen."""
    step = run.start_step
    for other in earlier if step else ():
        latest = other.rank.latest
        unrecorded = _UNRECORDED_SECONDS * latest.steps / max(latest.step_seconds, 1e-6) + 1
        if not other.start_step < step <= latest.step + 1 + (unrecorded if other.rank.state == "killed" else 0):
            continue
        for save in reversed(other.saves):
            beside = not (save.path and run.loaded) or any(_share_a_folder(save.path, path) for path in run.loaded)
            if beside and abs(save.step_number - step) <= 1:
                return other, save.step_number
        if not other.saves and not run.loaded and (other.unfinished or step == latest.step):
            return other, step
    return None


def _was_restarted_as(first: _Run, second: _Run) -> bool:
    """Whether the launcher or a fixed run id says so, with or without a checkpoint."""
    old, new = first.header, second.header
    if not first.unfinished or first.after is not None:
        return False
    if old.run_id == new.run_id or (old.launch is not None and old.launch == new.launch):
        return True
    same_job = old.job == new.job and (old.job is not None or new.started - first.rank.ended < _PROMPT_RESTART_SECONDS)
    return same_job and (new.restarts or 0) > (old.restarts or 0)


def _is_near(step: int, saved: int) -> bool:
    return saved * (1 - _STEP_TOLERANCE) - 1 <= step <= saved + 1


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts


def _are_same(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Also true where one path is relative, and the other is absolute and ends with it."""
    shorter, longer = sorted((first, second), key=len)
    return first == second or (longer[0] == "/" and longer[len(longer) - len(shorter) :] == shorter)


def _is_within(path: str, other: str) -> bool:
    inner, outer = _parts(path), _parts(other)
    return bool(outer) and (_are_same(inner, outer) or _are_same(inner[:-1], outer))


def _share_a_folder(first: str, second: str) -> bool:
    return _are_same(_parts(first)[:-1], _parts(second)[:-1])
