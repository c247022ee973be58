"""`report`, `list` and `compare`."""

from __future__ import annotations

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from otel_train._internal.cli import tables, terminal
from otel_train._internal.cli.contents import Report
from otel_train._internal.records.folders import Shelf, find, find_all
from otel_train._internal.records.launches import Launch
from otel_train._internal.records.lines import Lines, RecordError, Unreadable
from otel_train._internal.records.overview import Overview, overview
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.util.diagnostics import printable, say


def report(options: Namespace) -> int:
    found = Report(find(options.run, Shelf(options.dir)))
    if options.watch:
        terminal.watch(found)
    if options.html:
        _write_page(found, options.html)
    if options.json:
        print(json.dumps(found.as_json(), indent=2))
    else:
        terminal.show(terminal.report(found))
    if options.html:
        _tell(f"wrote {options.html}")
    return 0


def list_runs(options: Namespace) -> int:
    shelf = Shelf(options.dir)
    launches = [launch for text in options.runs for launch in find_all(text, shelf)]
    if not options.runs:
        launches = shelf.launches or [shelf.latest()]
        for error in shelf.refused.values():
            _tell(str(error))
    runs = []
    for launch in launches:
        try:
            runs.append(overview(RecordedRun(launch, skim=launch.files)))
        except RecordError as error:
            if len(launches) == 1:
                raise
            _tell(str(error))
    if runs and not _print_data(options, [dataclasses.asdict(run) for run in runs]):
        terminal.show(terminal.table(tables.LIST_HEADINGS, map(tables.list_row, runs), numeric_from=4))
    return 0 if runs else 2


def compare(options: Namespace) -> int:
    runs = []
    for launch in _to_compare(options.runs, Shelf(options.dir)):
        recorded = RecordedRun(launch)
        for each in recorded.missing():
            _tell(f"{launch.header.run_id}: {each}")
        run = overview(recorded)
        runs.append(run if options.total_steps is None else tables.projected_to(run, options.total_steps))
    _, slowdowns = tables.slowdowns(runs)
    data = [dataclasses.asdict(run) | {"slowdown": each} for run, each in zip(runs, slowdowns, strict=True)]
    if not _print_data(options, data):
        terminal.show(terminal.table(["", *(run.name for run in runs)], tables.comparison_rows(runs), numeric_from=1))
    return 0 if options.max_slowdown is None else _gate(runs, slowdowns, options.max_slowdown)


def _to_compare(texts: list[str], shelf: Shelf) -> list[Launch]:
    launches = [find(text, shelf) for text in texts] or [shelf.latest()]
    if len(launches) == 1:
        others = [each for each in shelf.launches if each.header != launches[0].header]
        if not others:
            raise RecordError(f"there is no other run in {shelf.folder} to compare with")
        launches.insert(len(texts), others[-1])
    return launches


def _gate(runs: list[Overview], slowdowns: list[float | None], limit: float) -> int:
    failed = False
    for run, slowdown in zip(runs, slowdowns, strict=True):
        if slowdown is None:
            raise RecordError(f"{run.id} can't be judged: it has too few steps, or a rank's record is missing")
        if slowdown > limit + 1e-9:
            _tell(f"{run.name} ({run.id}) is {slowdown:.1%} slower than {runs[0].id}; the limit is {limit * 100:g}%")
            failed = True
    return int(failed)


def _print_data(options: Namespace, runs: Sequence[dict[str, Any]]) -> bool:
    if options.json or options.csv:
        print(json.dumps(runs, indent=2) if options.json else tables.as_csv(runs).removesuffix("\n"))
    return bool(options.json or options.csv)


def _write_page(found: Report, path: Path) -> None:
    from otel_train._internal.cli.page import page

    try:
        Lines(path)
    except Unreadable:
        pass
    else:  # `report --html RUN`, with the file's name forgotten
        raise RecordError(f"{path} is a run record; name another file for --html")
    text = page(found, path.parent)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RecordError(f"{path} can't be written: {error.strerror}") from None


def _tell(message: str) -> None:
    say(printable(message, 2000))
