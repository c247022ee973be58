"""Writes the dashboards into the folder given, by default dashboards/ beside this file."""

import sys
from pathlib import Path

import runbook
from fleet import fleet
from grafana_foundation_sdk.builders import dashboard, text
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from owners import owners
from panels import filled, page
from ranks import ranks
from run import run


def runbook_page() -> dashboard.Dashboard:
    entries = runbook.entries().items()
    parts = (text.Panel().title(name).content(entry.text).span(12).height(7) for name, entry in entries)
    return filled(page("Runbook", "What each alert means, and what to do.", "6h"), *parts)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards")
    for board in (build().build() for build in (fleet, run, ranks, owners, runbook_page)):
        encoded = JSONEncoder(sort_keys=True, indent=2).encode(board)
        (folder / f"{board.uid.removeprefix('otel-train-')}.json").write_text(encoded + "\n")
