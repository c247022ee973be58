"""The `export` command: the runs' curves, with one value to a row."""

from __future__ import annotations

import csv
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator

from otel_train._internal.records.curves import Values
from otel_train._internal.records.folders import RunIndex, find_all
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.reports import choices
from otel_train._internal.reports.tables import csv_cell
from otel_train._internal.reports.text import tell

COLUMNS = "run_id", "step", "time", "name", "value"


def export(options: Namespace) -> int:
    index = RunIndex(options.dir)
    chosen = {files.paths: files for text in options.runs for files in find_all(text, index)}.values()
    runs = [RecordedRun(files, files.paths, "latest") for files in chosen or [index.latest()]]
    for run in runs:
        for each in run.missing():
            tell(f"{run.lead.header.run_id}: {each}")
    known = dict.fromkeys(name for run in runs for name in Values(run).scalars()) if options.metric else {}
    wanted = {choices.named(each, known, "metric") for each in options.metric}
    rows = (row for run in runs for row in _rows(run, wanted))
    if options.jsonl:
        sys.stdout.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            map(csv_cell, row) for part in ([COLUMNS], rows) for row in part
        )
    return 0


def _rows(run: RecordedRun, wanted: set[str]) -> Iterator[tuple[str, int, float, str, float | None]]:
    run_id = run.lead.header.run_id
    for name, curve in Values(run).curves().items():
        if name in wanted or not wanted:
            for step, time, value in zip(
                curve.steps.tolist(), curve.seconds.tolist(), curve.values.tolist(), strict=True
            ):
                yield run_id, int(step), time, name, None if math.isnan(value) else value
