"""What a list shows of one job. It holds none of the record, so that thousands fit in memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_train._internal.diagnosis import verdicts
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.records.curves import Curve
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.choosing import JobFiles
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.reading import MAX_CORES, gc_paused, on_cores, size_of
from otel_train._internal.reports import choices
from otel_train._internal.schema import catalog
from otel_train._internal.schema.curve_names import LOSS

_BYTES_PER_PROCESS, _BYTES_OF_A_JOB = 30_000_000, 100_000  # a job costs as much as reading so many more


class Trial:
    def __init__(self, files: JobFiles, job: Job, read_old_records: bool = True) -> None:
        self.files, self.figures, lead = files, job.figures, job.run.lead
        self.attempt, self.attempts = None if job.only is None else job.only + 1, len(job.links)
        self.scalars = job.scalars(latest_only=not read_old_records)
        findings = verdicts.in_brief(job.run)
        self.verdict: Finding | None = next(iter(findings), None)
        self.has_diverged = any(each.kind == "diverged" for each in findings)
        self.owner = str(lead.info(catalog.OWNER) or _owner_of_files(files))
        self.settings, self.fingerprints = job.hyperparameters, lead.fingerprints
        if (code := lead.code) is not None:
            self.settings |= {"git.commit": code.commit, "git.dirty": code.dirty} if code.commit else {}
            self.settings |= {f"version.{name}": version for name, version in code.versions.items()}
        self._smoothed: dict[str, Smoothed | None] = {}

    def smoothed(self, name: str, job: Job | None = None) -> Smoothed | None:
        """Reads the job again unless it is given, or has been asked for before."""
        if name not in self._smoothed:
            self._smoothed[name] = None
            with contextlib.suppress(RecordError):  # it has been deleted since
                if name in self.scalars and (curve := (job or self.files.opened("latest")).curve(name)):
                    self._smoothed[name] = _extremes(curve.smoothed())
        return self._smoothed[name]


class Smoothed(NamedTuple):
    """The lowest and the highest value of a smoothed curve, each with its step."""

    min: tuple[float, int]
    max: tuple[float, int]
    last: float


def read_trials(jobs: Sequence[JobFiles], metric: str | None) -> Iterator[Trial | RecordError]:
    sizes = (size_of(path) for job in jobs for link in job.links for path in link.files.paths)
    processes = min((sum(sizes) + _BYTES_OF_A_JOB * len(jobs)) // _BYTES_PER_PROCESS, MAX_CORES)
    return on_cores(processes, functools.partial(_read_trial, metric=metric), jobs)


def _read_trial(files: JobFiles, metric: str | None) -> Trial | RecordError:
    try:
        with gc_paused():
            return trial_of(files, files.opened(), metric)
    except RecordError as error:
        return error


def trial_of(files: JobFiles, job: Job, metric: str | None = None) -> Trial:
    """Smooths the curve that a list is likely to go by, while the record is open."""
    trial = Trial(files, job, read_old_records=bool(metric))
    with contextlib.suppress(RecordError):  # other runs may have that metric
        name = choices.named(metric, trial.scalars, "metric") if metric else choices.validation_metric(trial.scalars)
        if choices.is_noisy(name := name or LOSS, trial.scalars.get(name)) and job.run.lead.is_read_through:
            trial.smoothed(name, job)
    return trial


def _extremes(curve: Curve) -> Smoothed | None:
    if not len(values := curve.values):
        return None
    low, high = ((float(f"{values[at]:.9g}"), int(curve.steps[at])) for at in (values.argmin(), values.argmax()))
    return Smoothed(low, high, float(f"{values[-1]:.9g}"))


def _owner_of_files(files: JobFiles) -> str:
    with contextlib.suppress(OSError, KeyError, NotImplementedError):
        return files.shown.paths[0].owner()
    return ""
