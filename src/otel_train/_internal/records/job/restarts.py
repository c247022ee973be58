"""Finds the runs that resume one another, which are the attempts of one job."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from otel_train._internal.core.health.judgements import is_plan_certain, is_well_short
from otel_train._internal.core.saves.files import is_same_file
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.records.reading import MAX_CORES, on_cores
from otel_train._internal.records.renumbering import AS_RECORDED, Numbering
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.schema import catalog
from otel_train._internal.schema.stamps import FileStamp

_PROMPT_RESTART_SECONDS = 900.0  # with no job id, a restart must follow within this time
_UNRECORDED_SECONDS = 5.0  # of training that a killed run's record may lack
_STEP_TOLERANCE = 0.02  # an optimizer does not count the updates that a gradient scaler skips
_RUNS_PER_PROCESS = 400
_PLANS_OF_ONE_RUN = "progress_bar", "trainer"  # sources that count the steps which a run will really take


class Link(NamedTuple):
    """One attempt of a job."""

    files: RunFiles
    numbering: Numbering = AS_RECORDED
    resumes: int | None = None  # the place in the job of the attempt that it goes on from, once it has taken a step
    resumed_at: int = 0  # after this step of the job


class _Save(NamedTuple):
    path: str | None
    step: int
    stamp: FileStamp | None


class Launch:
    """What joining needs of a run, as its first rank saw it. Its saves are read only if they are asked for."""

    def __init__(self, files: RunFiles, rank: Rank) -> None:
        self.files, self.header, self.latest, self.state = files, files.header, rank.latest, rank.state
        self.started, self.ended, self.size = rank.started, rank.ended, rank.info(catalog.PARAMETERS)
        self.start_step = rank.start_step
        self.plan = int(rank.value(catalog.PLANNED_STEPS) or 0)
        source = str(rank.info(catalog.filled(catalog.SOURCE, "planned_steps")))
        self.plan_is_own = source in _PLANS_OF_ONE_RUN
        end = rank.end
        is_held_to_plan = end is not None and not end.stop_reason and is_plan_certain(source, end.in_loop)
        stopped_early = is_held_to_plan and is_well_short(rank.latest.step, self.plan)
        self.unfinished = rank.state not in ("completed", "unknown") or stopped_early
        first = (each for each in rank.checkpoints if each.step_number <= self.start_step and not each.error)
        self.loaded = {each.path: each.stamp for each in first if each.operation == "load" and each.path}

    @functools.cached_property
    def saves(self) -> list[_Save]:
        with contextlib.suppress(RecordError):  # an unreadable run must not spoil the report of another
            every = Rank(self.files.paths[0], "outline").checkpoints
            made = (each for each in every if each.operation == "save" and not each.error)
            return [_Save(each.path, each.step_number, each.stamp) for each in made]
        return []

    @functools.cached_property
    def saved_names(self) -> set[str]:
        """The last two parts of each save's path."""
        return {name for save in self.saves if save.path for name in _parts(save.path)[-2:]}

    def could_precede(self, later: Launch) -> bool:
        is_alike = self.size == later.size or self.size is None or later.size is None
        return is_alike and self.ended <= later.started + CLOCK_SKEW_SECONDS


class _Run:
    """A launch, with its place among the others."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.before: _Run | None = None
        self.after: _Run | None = None
        self.source: tuple[_Run, int] | None = None  # the run whose checkpoint it began from, and that run's step


def launches_of(runs: Sequence[RunFiles]) -> list[Launch]:
    return list(filter(None, on_cores(min(len(runs) // _RUNS_PER_PROCESS, MAX_CORES), _launch_of, runs)))


def _launch_of(files: RunFiles) -> Launch | None:
    with contextlib.suppress(RecordError):
        return Launch(files, Rank(files.paths[0], "latest"))
    return None


def jobs_among(launches: Iterable[Launch]) -> list[list[Link]]:
    """Of launches from one folder of records. The job that began first comes first."""
    runs = [_Run(each) for each in sorted(launches, key=lambda each: each.header.started)]
    seen: defaultdict[str, list[_Run]] = defaultdict(list)
    unfinished: defaultdict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        launch, name = run.launch, run.launch.header.name
        may_resume = launch.start_step or (launch.loaded and unfinished[name])  # or it is the next trial of a sweep
        earlier = reversed(seen[name] if may_resume else unfinished[name])
        _join(run, [other for other in earlier if other.launch.could_precede(launch)])
        seen[name].append(run)
        unfinished[name] += [run] * launch.unfinished
    return [_links(run) for run in runs if run.before is None]


def _links(first: _Run) -> list[Link]:
    runs, links = [first], [Link(first.launch.files)]
    plan, latest_to_train = first.launch.plan, first
    while (run := runs[-1].after) is not None:
        launch, (source, step) = run.launch, run.source or (latest_to_train, run.launch.start_step)
        place = runs.index(source)
        shift = links[place].numbering.shift if step else 0
        if not launch.start_step or step - launch.start_step > 1:
            shift += step - launch.start_step
        runs.append(run)
        if launch.latest.steps:
            numbering = Numbering(shift, plan if shift and _took_jobs_plan(launch, plan, shift) else None)
            links.append(Link(launch.files, numbering, place, launch.start_step + shift))
            plan, latest_to_train = numbering.job_plan or (launch.plan + shift if launch.plan else plan), run
        else:  # where it goes on from is not known yet
            links.append(Link(launch.files))
    return links


def _took_jobs_plan(launch: Launch, plan: int, shift: int) -> bool:
    """A run that completes short of an inferred plan withdraws it."""
    step = launch.latest.step + shift
    return launch.plan == plan and step <= plan and not launch.plan_is_own if launch.plan else step == plan


def _join(run: _Run, earlier: list[_Run]) -> None:
    """Links a run to the one that it continues, if any. `earlier` has the latest first."""
    launch = run.launch
    run.source = _by_path(launch, earlier) or _by_step(launch, earlier)
    if run.source is not None:
        before = run.source[0]
        # Runs in between may have begun from the same checkpoint, and died before they saved another.
        while (following := before.after) is not None:
            if not (following.launch.unfinished and following in earlier):
                return  # a branch of its own, as in a sweep from one checkpoint
            before = following
    elif restarted := next((e for e in earlier if e.after is None and _was_restarted_as(e.launch, launch)), None):
        before = restarted
    else:
        return
    run.before, before.after = before, run


def _by_path(run: Launch, earlier: list[_Run]) -> tuple[_Run, int] | None:
    """The run that saved the checkpoint which this one loaded, and the step of that save."""
    names = {name for path in run.loaded for name in _parts(path)[-2:]}
    for other in (each for each in earlier if names and not names.isdisjoint(each.launch.saved_names)):
        for save in reversed(other.launch.saves):
            if any(_is_loaded(save, path, stamp) for path, stamp in run.loaded.items()):
                # Loading a finished run's weights and counting from step 0 is a new job, such as a fine-tune.
                fits = _is_near(run.start_step, save.step) if run.start_step else other.launch.unfinished
                return (other, save.step) if fits else None
    return None


def _is_loaded(save: _Save, path: str, stamp: FileStamp | None) -> bool:
    if not save.path:
        return False
    is_renamed = is_same_file(save.stamp, stamp) and _share_a_folder(save.path, path)
    return is_renamed or _is_within(path, save.path) or _is_within(save.path, path)


def _by_step(run: Launch, earlier: list[_Run]) -> tuple[_Run, int] | None:
    """The same, by step number: for a checkpoint that was renamed, or whose save or load was not seen."""
    step = run.start_step
    for found in earlier if step else ():
        other, latest = found.launch, found.launch.latest
        unrecorded = _UNRECORDED_SECONDS * latest.steps / max(latest.step_seconds, 1e-6) + 1
        if not other.start_step < step <= latest.step + 1 + (unrecorded if other.state == "killed" else 0):
            continue
        for save in (each for each in reversed(other.saves) if abs(each.step - step) <= 1):
            if _are_beside([save], run.loaded):
                return found, save.step
        if other.state == "killed" and step >= latest.step and _are_beside(other.saves[-1:], run.loaded):
            return found, step  # its record may lack its last save
        if not other.saves and not run.loaded and (other.unfinished or step == latest.step):
            return found, step
    return None


def _are_beside(saves: list[_Save], loaded: Collection[str]) -> bool:
    """True where a path is not known."""
    return all(not (save.path and loaded) or any(_share_a_folder(save.path, path) for path in loaded) for save in saves)


def _was_restarted_as(first: Launch, second: Launch) -> bool:
    """Whether the launcher or a fixed run id says so, with or without a checkpoint."""
    old, new = first.header, second.header
    if not first.unfinished:
        return False
    if second.latest.steps and not second.start_step and second.loaded.items() - first.loaded.items() and first.saves:
        return False  # it may go on from a copy of any save, so its steps can't be numbered
    if old.run_id == new.run_id or (old.launch is not None and old.launch == new.launch):
        return True
    same_job = old.job == new.job and (old.job is not None or new.started - first.ended < _PROMPT_RESTART_SECONDS)
    return same_job and (new.restarts or 0) > (old.restarts or 0)


def _is_near(step: int, saved: int) -> bool:
    return saved * (1 - _STEP_TOLERANCE) - 1 <= step <= saved + 1


@functools.lru_cache(2**15)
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
