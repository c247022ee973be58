"""The commands that show records: `report`, `list` and `compare`. Each returns its exit code."""

from __future__ import annotations

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from otel_train._internal.cli import tables, terminal
from otel_train._internal.cli.contents import Report
from otel_train._internal.cli.text import tell
from otel_train._internal.records.folders import RunIndex, find, find_all
from otel_train._internal.records.lines import Lines, RecordError, Unreadable
from otel_train._internal.records.overview import Overview, overview
from otel_train._internal.records.run_files import RunFiles
from otel_train._internal.records.runs import RecordedRun


def report(options: Namespace) -> int:
    found = Report(find(options.run, RunIndex(options.dir)))
    if options.watch:
        terminal.watch(found)
    if options.html:
        _write_page(found, options.html)
    if options.json:
        print(json.dumps(found.as_json(), indent=2))
    else:
        terminal.show(terminal.rendered(found))
    if options.html:
        tell(f"wrote {options.html}")
    return 0


def list_runs(options: Namespace) -> int:
    index = RunIndex(options.dir)
    chosen = [files for text in options.runs for files in find_all(text, index)]
    if not options.runs:
        chosen = index.runs or [index.latest()]
        for error in index.refused.values():
            tell(error)
    runs = []
    for files in chosen:
        try:
            runs.append(overview(RecordedRun(files, skim=files.paths)))
        except RecordError as error:
            if len(chosen) == 1:
                raise
            tell(error)
    if runs and not _print_data(options, [dataclasses.asdict(run) for run in runs]):
        terminal.show(terminal.table(tables.LIST_HEADINGS, map(tables.list_row, runs), numeric_from=4))
    return 0 if runs else 2


def compare(options: Namespace) -> int:
    runs = []
    for files in _to_compare(options.runs, RunIndex(options.dir)):
        recorded = RecordedRun(files)
        for each in recorded.missing():
            tell(f"{files.header.run_id}: {each}")
        run = overview(recorded)
        runs.append(run if options.total_steps is None else tables.projected_to(run, options.total_steps))
    _, slowdowns = tables.slowdowns(runs)
    data = [dataclasses.asdict(run) | {"slowdown": each} for run, each in zip(runs, slowdowns, strict=True)]
    if not _print_data(options, data):
        terminal.show(terminal.table(["", *(run.name for run in runs)], tables.comparison_rows(runs), numeric_from=1))
    return 0 if options.max_slowdown is None else _gate(runs, slowdowns, options.max_slowdown)


def _to_compare(texts: list[str], index: RunIndex) -> list[RunFiles]:
    chosen = [find(text, index) for text in texts] or [index.latest()]
    if len(chosen) == 1:
        others = [each for each in index.runs if each.header != chosen[0].header]
        if not others:
            raise RecordError(f"there is no other run in {index.folder} to compare with")
        chosen.insert(len(texts), others[-1])
    return chosen


def _gate(runs: list[Overview], slowdowns: list[float | None], limit: float) -> int:
    """The exit code for `--max-slowdown`."""
    failed = False
    for run, slowdown in zip(runs, slowdowns, strict=True):
        if slowdown is None:
            raise RecordError(f"{run.id} can't be judged: it has too few steps, or a rank's record is missing")
        if slowdown > limit + 1e-9:
            tell(f"{run.name} ({run.id}) is {slowdown:.1%} slower than {runs[0].id}; the limit is {limit * 100:g}%")
            failed = True
    return int(failed)


def _print_data(options: Namespace, runs: Sequence[dict[str, Any]]) -> bool:
    if options.json or options.csv:
        print(json.dumps(runs, indent=2) if options.json else tables.as_csv(runs).removesuffix("\n"))
    return bool(options.json or options.csv)


def _write_page(found: Report, path: Path) -> None:
    from otel_train._internal.cli.page import page  # here, since matplotlib is slow to import

    try:
        Lines(path)
    except Unreadable:
        pass
    else:  # someone typed `report --html RUN`, which would overwrite the record
        raise RecordError(f"{path} is a run record; name another file for --html")
    text = page(found, path.parent)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RecordError(f"{path} can't be written: {error.strerror}") from None
