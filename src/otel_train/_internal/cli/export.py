"""The `export` command: the runs' curves, with one value to a row."""

from __future__ import annotations

import csv
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator

from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.choosing import all_jobs, one_job
from otel_train._internal.reports import choices
from otel_train._internal.reports.tables import csv_cell
from otel_train._internal.reports.text import tell
from otel_train._internal.util.wording import counted

COLUMNS = "run_id", "step", "time", "name", "value"
_OF_AN_ATTEMPT = "attempt", "thrown_away"


def export(options: Namespace) -> int:
    index = RunIndex(options.dir)
    found = (
        all_jobs(options.runs, index, options.attempt)
        if options.runs
        else one_job(None, index).attempts(options.attempt)
    )
    jobs = [each.opened("latest") for each in {(each.shown.paths, each.only): each for each in found}.values()]
    for job in jobs:
        for attempt in job.attempts:
            for each in attempt.run.missing():
                tell(f"{attempt.figures.id}: {each}")
        if thrown_away := sum(each.thrown_away for each in job.attempts):
            left_out = f"left out {counted(thrown_away, 'step')} that a restart threw away"
            tell(f"{job.figures.id}: {left_out}; --attempt all has them")
    known = dict.fromkeys(name for job in jobs for name in job.scalars()) if options.metric else {}
    wanted = {choices.named(each, known, "metric") for each in options.metric}
    columns = COLUMNS + _OF_AN_ATTEMPT * any(options.attempt or job.only is not None for job in jobs)
    rows = (row[: len(columns)] for job in jobs for row in _rows(job, wanted))
    if options.jsonl:
        sys.stdout.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            map(csv_cell, row) for part in ([columns], rows) for row in part
        )
    return 0


def _rows(job: Job, wanted: set[str]) -> Iterator[tuple[object, ...]]:
    alone = job.every[job.only or 0] if len(job.attempts) == 1 else None
    number, kept_until = (alone.number, alone.kept_until) if alone else (None, math.inf)
    for name, curve in job.curves(wanted or None).items():
        for step, time, value in zip(curve.steps.tolist(), curve.seconds.tolist(), curve.values.tolist(), strict=True):
            shown = None if math.isnan(value) else value
            yield job.figures.id, int(step), round(time, 6), name, shown, number, step > kept_until
