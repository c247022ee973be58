"""The commands that show records: `report`, `list` and `compare`. Each returns its exit code."""

from __future__ import annotations

import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.choosing import JobFiles, all_jobs, jobs_of, one_job
from otel_train._internal.records.lines import Lines, RecordError, Unreadable
from otel_train._internal.records.reading import MAX_CORES, gc_paused
from otel_train._internal.reports import tables
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.sweeps import Sweep, matching
from otel_train._internal.reports.text import tell
from otel_train._internal.reports.trials import Trial, read_trials, trial_of
from otel_train._internal.schema.curve_names import LOSS
from otel_train._internal.util.rate_limit import RateLimit
from otel_train._internal.util.wording import counted

_SIDE_BY_SIDE = 6  # of a sweep, in a terminal
_SHOWN_SETTINGS = 20


def report(options: Namespace) -> int:
    from otel_train._internal.cli import terminal  # not for `list`, which must be quick
    from otel_train._internal.page import files

    def write_page(is_watched: bool) -> None:
        _write_page(options.html, lambda: files.of_report(found, options.html.parent, is_watched), options.watch)

    with gc_paused():
        found = Report(one_job(options.run, RunIndex(options.dir), options.attempt), options.metric, options.mode)
    if options.watch:
        rewrites = RateLimit(1, 1 / files.REWRITE_SECONDS)
        try:
            terminal.watch(
                found, lambda: write_page(True) if options.html and rewrites.take(time.monotonic()) else None
            )
        except KeyboardInterrupt:
            if options.html:  # or the page would go on reloading itself
                write_page(False)
            raise
    with gc_paused():
        if options.html:
            write_page(False)
        if options.json:
            print(tables.as_json(found.as_json()))
        else:
            terminal.show(terminal.rendered(found))
    if options.html:
        tell(f"wrote {options.html}")
    return 0


@gc_paused()
def list_runs(options: Namespace) -> int:
    if not (trials := _readable(list(read_trials(_every(options, RunIndex(options.dir)), options.metric)))):
        return 2
    sweep = Sweep(matching(trials, options.where), options.metric, options.mode)
    if options.metric or options.last:
        sweep.rank(options.last)
    if not _print_data(options, lambda: [sweep.as_data(trial) for trial in sweep.trials]):
        lines, left_out = tables.listing(sweep, shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000)
        print("\n".join(lines))
        if left_out:
            tell(f"no room for {counted(left_out, 'more hyperparameter')} in which the runs differ; --csv has them all")
    for note in sweep.notes:
        tell(note)
    if unjudged := [trial.figures.id for trial in sweep.trials if trial.verdict is None]:
        tell(f"too large to judge in a list: {', '.join(unjudged)}; `otel-train report` gives the verdict")
    return 0


def compare(options: Namespace) -> int:
    from otel_train._internal.cli import terminal
    from otel_train._internal.page import files

    index, is_ranked = RunIndex(options.dir), bool(options.metric or options.last)
    chosen = _every(options, index) if is_ranked or options.where or options.attempt == "all" else []
    is_sweep, jobs = len(chosen) > 1, dict[Trial, Job]()

    def read(each: JobFiles) -> Trial | RecordError:
        try:
            job = each.opened("whole", MAX_CORES)
            jobs[trial := trial_of(each, job, options.metric or LOSS)] = job
        except RecordError as error:
            if not is_sweep:
                raise
            return error
        return trial

    if not (trials := _readable(list(map(read, chosen if is_sweep else _to_compare(options, index))))):
        return 2
    sweep = Sweep(matching(trials, options.where), options.metric, options.mode)
    if is_ranked and options.max_slowdown is None:  # a gate's baseline stays the first
        sweep.rank(options.last)
    found = Comparison(sweep, jobs, options.target, options.total_steps)
    if options.html:
        _write_page(options.html, lambda: files.of_comparison(found))
    if not _print_data(options, found.as_data):
        shown = _SIDE_BY_SIDE if is_sweep else len(found.runs)
        outcomes = found.outcomes() | found.likeness()
        parts = found.speeds().items(), outcomes.items(), list(found.settings().items())[:_SHOWN_SETTINGS]
        rows = [[label, *cells[:shown]] for part in parts for label, cells in part]
        terminal.show(terminal.table(["", *found.labels[:shown]], rows, numeric_from=1))
        if found.runs[shown:] or sweep.differing[_SHOWN_SETTINGS:]:
            tell(f"the table is cut to fit; --html and --csv have all {len(found.runs):,} runs and every difference")
    for note in found.notes():
        tell(note)
    if options.html:
        tell(f"wrote {options.html}")
    return 0 if options.max_slowdown is None else _gate(found, options.max_slowdown)


def _every(options: Namespace, index: RunIndex) -> list[JobFiles]:
    chosen = all_jobs(options.runs, index, options.attempt)
    for error in () if options.runs else index.refused.values():
        tell(error)
    return chosen


def _readable(found: Sequence[Trial | RecordError]) -> list[Trial]:
    """Of several, one that can't be read is named and left out."""
    for error in (each for each in found if isinstance(each, RecordError)):
        if len(found) == 1:
            raise error
        tell(error)
    return [each for each in found if isinstance(each, Trial)]


def _to_compare(options: Namespace, index: RunIndex) -> list[JobFiles]:
    """A job is not compared with a part of itself, but its last attempt is."""
    chosen = [one_job(text, index, options.attempt) for text in options.runs or [None]]
    if len(chosen) == 1:
        own = [link.files.header for link in chosen[0].links]
        others = [each for each in index.runs if each.header != chosen[0].shown.header]
        if not others:
            raise RecordError(f"there is no other run in {index.folder} to compare with")
        latest = next((each for each in reversed(others) if each.header not in own), others[-1])
        chosen.insert(len(options.runs), jobs_of([latest], index)[0].attempts(options.attempt)[-1])
    in_parts = [each.links[0].files.header for each in chosen if each.only is not None]
    return [
        each.attempts("last")[0] if each.only is None and each.links[0].files.header in in_parts else each
        for each in chosen
    ]


def _gate(found: Comparison, limit: float) -> int:
    """The exit code for `--max-slowdown`."""
    failed, first = False, found.runs[0].id
    for run, slowdown, difference in zip(found.runs, found.slowdowns, found.differences, strict=True):
        if slowdown is None:
            raise RecordError(f"{run.id} can't be judged: it has too few steps, or a rank's record is missing")
        if slowdown > limit + 1e-9:
            where = f", most of it in {difference.phase}" if difference and difference.phase else ""
            tell(f"{run.name} ({run.id}) is {slowdown:.1%} slower than {first}{where}; the limit is {limit * 100:g}%")
            failed = True
    return int(failed)


def _print_data(options: Namespace, runs: Callable[[], Sequence[dict[str, Any]]]) -> bool:
    if options.json or options.csv:
        print(tables.as_json(runs()) if options.json else tables.as_csv(runs()).removesuffix("\n"))
    return bool(options.json or options.csv)


def _write_page(path: Path, page: Callable[[], str], is_being_read: bool = False) -> None:
    try:
        Lines(path)
    except Unreadable:
        pass
    else:  # someone typed `report --html RUN`, which would overwrite the record
        raise RecordError(f"{path} is a run record; name another file for --html")
    text = page()
    try:
        if is_being_read and path.is_file():  # a reload must not find half a page
            draft = (place := path.resolve()).with_name(f".{os.getpid()}.draft.html")
            draft.write_text(text, encoding="utf-8")
            shutil.copymode(place, draft)
            draft.replace(place)
        else:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RecordError(f"{path} can't be written: {error.strerror}") from None
