"""The report of the latest run that a test has made."""

import json
import os

from support.fake_record import command

OF_ANY_TINY_MODEL = "healthy", "cpu_starved", "gc_bound", "input_bound", "checkpoint_bound", "slowed_down"


def report_in(folder=None):
    return json.loads(command("report", "--dir", folder or os.environ["OTEL_TRAIN_DIR"], "--json")[0])


def every_finding(report):
    """By kind."""
    return {each["kind"]: each for each in (report["verdict"], *report["findings"])}


def findings_in(report):
    """Less those that a busy machine or a tiny model may add."""
    return {kind: each for kind, each in every_finding(report).items() if kind not in OF_ANY_TINY_MODEL}
