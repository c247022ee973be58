"""A report or a comparison as one file, which fetches nothing."""

from __future__ import annotations

import base64
import hashlib
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

from markupsafe import Markup

from otel_train._internal.page import html
from otel_train._internal.page.traces import Detail
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report

REWRITE_SECONDS = 4.0  # under `--watch`
_DETAIL = Detail(points=120_000, least_curves=8)


def of_report(report: Report, folder: Path, is_watched: bool) -> str:
    """Links to profiles are relative to `folder`, where the page will be written."""

    def link(path: str) -> str:
        return quote(os.fsencode(Path(os.path.relpath(path, folder)).as_posix()))

    return html.of_report(report, _DETAIL, link, **_frame(report.run.state == "running", is_watched))


def of_comparison(found: Comparison) -> str:
    return html.of_comparison(found, _DETAIL, **_frame(any(run.state == "running" for run in found.runs), False))


def _frame(is_running: bool, is_watched: bool) -> dict[str, Any]:
    scripts = [html.script(name) for name in (*html.PLOT_SCRIPTS, *["watched.js"] * is_watched)]
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts)
    allowed = " ".join(f"'sha256-{each}'" for each in digests)
    return {
        "frame": "file.html",
        "links": None,
        "scripts": list(map(Markup, scripts)),
        "policy": Markup(f"{html.POLICY}; script-src {allowed}"),
        "written": datetime.now(timezone.utc),
        "is_running": is_running,
        "is_watched": is_watched,
    }
