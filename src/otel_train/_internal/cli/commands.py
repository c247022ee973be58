"""The commands that show records: `report`, `list` and `compare`. Each returns its exit code."""

from __future__ import annotations

import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from otel_train._internal.records.folders import RunIndex, find, find_all
from otel_train._internal.records.lines import Lines, RecordError, Unreadable
from otel_train._internal.records.reading import MAX_CORES, gc_paused
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports import tables
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.sweeps import Sweep, Trial, matching
from otel_train._internal.reports.text import tell
from otel_train._internal.util.wording import counted

_SIDE_BY_SIDE = 6  # of a sweep, in a terminal
_SHOWN_SETTINGS = 20


def report(options: Namespace) -> int:
    from otel_train._internal.cli import terminal  # not for `list`, which must be quick
    from otel_train._internal.page import html

    with gc_paused():
        found = Report(find(options.run, RunIndex(options.dir)), options.metric, options.mode)
    if options.watch:
        terminal.watch(found)
    with gc_paused():
        if options.html:
            _write_page(options.html, lambda: html.of_report(found, options.html.parent))
        if options.json:
            print(tables.as_json(found.as_json()))
        else:
            terminal.show(terminal.rendered(found))
    if options.html:
        tell(f"wrote {options.html}")
    return 0


@gc_paused()
def list_runs(options: Namespace) -> int:
    def read(files: RunFiles) -> RecordedRun:
        needs_steps = files.header.world_size > 1 and (options.json or options.csv)  # for `communication_share`
        return RecordedRun(files, files.paths, "ends" if needs_steps else "latest")

    if not (trials := _trials(_every(options.runs, RunIndex(options.dir)), read)):
        return 2
    sweep = Sweep(matching(trials, options.where), options.metric, options.mode, bool(options.metric))
    if options.metric or options.last:
        sweep.rank(options.last)
    if not _print_data(options, lambda: [sweep.as_data(trial) for trial in sweep.trials]):
        lines, left_out = tables.listing(sweep, shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000)
        print("\n".join(lines))
        if left_out:
            tell(f"no room for {counted(left_out, 'more hyperparameter')} in which the runs differ; --csv has them all")
    for note in sweep.notes:
        tell(note)
    return 0


def compare(options: Namespace) -> int:
    from otel_train._internal.cli import terminal
    from otel_train._internal.page import html

    index, is_ranked = RunIndex(options.dir), bool(options.metric or options.last)
    chosen = _every(options.runs, index) if is_ranked or options.where else []
    if len(chosen) > 1:
        trials = _trials(chosen, RecordedRun)
    else:
        trials = [Trial(RecordedRun(files, max_cores=MAX_CORES)) for files in _to_compare(options.runs, index)]
    if not trials:
        return 2
    sweep = Sweep(matching(trials, options.where), options.metric, options.mode, read_old_records=True)
    for trial in sweep.trials:
        for each in trial.run.missing():
            tell(f"{trial.figures.id}: {each}")
    if is_ranked and options.max_slowdown is None:  # a gate's baseline stays the first
        sweep.rank(options.last)
    found = Comparison(sweep, options.target, options.total_steps)
    if options.html:
        _write_page(options.html, lambda: html.of_comparison(found))
    if not _print_data(options, found.as_data):
        shown = _SIDE_BY_SIDE if len(chosen) > 1 else len(found.runs)
        outcomes = found.outcomes() | found.likeness()
        parts = found.speeds().items(), outcomes.items(), list(found.settings().items())[:_SHOWN_SETTINGS]
        rows = [[label, *cells[:shown]] for part in parts for label, cells in part]
        terminal.show(terminal.table(["", *(run.name for run in found.runs[:shown])], rows, numeric_from=1))
        if found.runs[shown:] or sweep.differing[_SHOWN_SETTINGS:]:
            tell(f"the table is cut to fit; --html and --csv have all {len(found.runs):,} runs and every difference")
    for note in sweep.notes:
        tell(note)
    if options.html:
        tell(f"wrote {options.html}")
    return 0 if options.max_slowdown is None else _gate(found, options.max_slowdown)


def _every(texts: list[str], index: RunIndex) -> list[RunFiles]:
    """All that the arguments match, or with none all in the folder."""
    if texts:
        return [files for text in texts for files in find_all(text, index)]
    chosen = index.runs or [index.latest()]
    for error in index.refused.values():
        tell(error)
    return chosen


def _trials(chosen: list[RunFiles], read: Callable[[RunFiles], RecordedRun]) -> list[Trial]:
    """Of several, one that can't be read is named and left out."""
    trials = []
    for files in chosen:
        try:
            trials.append(Trial(read(files)))
        except RecordError as error:
            if len(chosen) == 1:
                raise
            tell(error)
    return trials


def _to_compare(texts: list[str], index: RunIndex) -> list[RunFiles]:
    chosen = [find(text, index) for text in texts] or [index.latest()]
    if len(chosen) == 1:
        others = [each for each in index.runs if each.header != chosen[0].header]
        if not others:
            raise RecordError(f"there is no other run in {index.folder} to compare with")
        chosen.insert(len(texts), others[-1])
    return chosen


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


def _write_page(path: Path, page: Callable[[], str]) -> None:
    try:
        Lines(path)
    except Unreadable:
        pass
    else:  # someone typed `report --html RUN`, which would overwrite the record
        raise RecordError(f"{path} is a run record; name another file for --html")
    text = page()
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RecordError(f"{path} can't be written: {error.strerror}") from None
