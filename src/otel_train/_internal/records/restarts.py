"""Which runs resume each other, and so are one job."""

from __future__ import annotations

import functools
from pathlib import PurePosixPath
from typing import NamedTuple

from otel_train._internal.records.launches import Launch
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint

_PROMPT_RESTART_SECONDS = 900.0
_UNRECORDED_SECONDS = 5.0
_STEP_TOLERANCE = 0.02  # an optimizer does not count the updates that a gradient scaler skips


class Link(NamedTuple):
    launch: Launch
    resumed_at: int  # in the numbering of the run before


class _Attempt:
    """A run as its first rank saw it. The middle of the record is read only if its checkpoints are needed."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.header = launch, launch.header
        self.rank = Rank(launch.files[0], skim=True)
        self.ended = self.rank.started + self.rank.elapsed
        self.unfinished = self.rank.state != "completed"
        self.start_step = self.rank.start_step
        self.before: _Attempt | None = None
        self.after: _Attempt | None = None
        self.origin: tuple[_Attempt, int] | None = None  # whose checkpoint it began from, and of which step
        self.resumed_at = 0

    @functools.cached_property
    def saves(self) -> list[Checkpoint]:
        return [each for each in Rank(self.launch.files[0]).checkpoints if each.operation == "save" and not each.error]

    @functools.cached_property
    def loaded(self) -> list[str]:
        first = (each for each in self.rank.checkpoints if each.step_number <= self.start_step and not each.error)
        return [each.path for each in first if each.operation == "load" and each.path]

    def could_precede(self, later: _Attempt) -> bool:
        sizes = {self.rank.info(catalog.PARAMETERS), later.rank.info(catalog.PARAMETERS)} - {None}
        return len(sizes) < 2 and self.ended <= later.rank.started + CLOCK_SKEW_SECONDS


def job_of(launch: Launch, launches: list[Launch]) -> list[Link]:
    """The runs of its job, in order. `launches` are those of its folder, oldest first."""
    attempts: list[_Attempt] = []
    for each in (each for each in launches if each.header.name == launch.header.name):
        try:
            attempt = _Attempt(each)
            _join(attempt, [other for other in reversed(attempts) if other.could_precede(attempt)])
            attempts.append(attempt)
        except RecordError:  # it is refused when it is asked for itself
            continue
    current = next((each for each in attempts if each.header == launch.header), None)
    if current is None:
        return [Link(launch, 0)]
    while current.before is not None:
        current = current.before
    links = [Link(current.launch, 0)]
    while (current := current.after) is not None:
        links.append(Link(current.launch, current.resumed_at))
    return links


def _join(run: _Attempt, earlier: list[_Attempt]) -> None:
    """`earlier` has the latest first."""
    run.origin = _by_path(run, earlier) or _by_step(run, earlier)
    if run.origin is not None:
        before, run.resumed_at = run.origin
        # Runs in between may have begun from the same checkpoint, and died before they saved another.
        while (following := before.after) is not None:
            if not (following.unfinished and following in earlier):
                return  # a branch of its own, as in a sweep from one checkpoint
            if following.origin == run.origin:
                run.resumed_at = following.start_step
            before = following
    elif (restarted := next((each for each in earlier if _was_restarted_as(each, run)), None)) is not None:
        before, run.resumed_at = restarted, run.start_step
    else:
        return
    run.before, before.after = before, run


def _by_path(run: _Attempt, earlier: list[_Attempt]) -> tuple[_Attempt, int] | None:
    for other in earlier if run.loaded else ():
        for save in reversed(other.saves):
            if save.path and any(_is_within(path, save.path) or _is_within(save.path, path) for path in run.loaded):
                # With no step number, weights from a finished run are the start of something else.
                fits = _is_near(run.start_step, save.step_number) if run.start_step else other.unfinished
                return (other, save.step_number) if fits else None
    return None


def _by_step(run: _Attempt, earlier: list[_Attempt]) -> tuple[_Attempt, int] | None:
    """For a checkpoint that was renamed, or whose saving or loading was not seen."""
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


def _was_restarted_as(first: _Attempt, second: _Attempt) -> bool:
    """By its launcher's word, with or without a checkpoint."""
    old, new = first.header, second.header
    if not first.unfinished or first.after is not None:
        return False
    if old.run_id == new.run_id or (old.launch is not None and old.launch == new.launch):
        return True
    same_job = old.job == new.job and (old.job is not None or new.started - first.ended < _PROMPT_RESTART_SECONDS)
    return same_job and (new.restarts or 0) > (old.restarts or 0)


def _is_near(step: int, saved: int) -> bool:
    return saved * (1 - _STEP_TOLERANCE) - 1 <= step <= saved + 1


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts


def _are_same(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """One may be relative and the other not."""
    shorter, longer = sorted((first, second), key=len)
    return first == second or (longer[0] == "/" and longer[len(longer) - len(shorter) :] == shorter)


def _is_within(path: str, other: str) -> bool:
    inner, outer = _parts(path), _parts(other)
    return bool(outer) and (_are_same(inner, outer) or _are_same(inner[:-1], outer))


def _share_a_folder(first: str, second: str) -> bool:
    return _are_same(_parts(first)[:-1], _parts(second)[:-1])
