"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from otel_train._internal.cli import contents
from otel_train._internal.cli.contents import Report
from otel_train._internal.cli.plots import plots
from otel_train._internal.cli.text import escaped
from otel_train._internal.diagnosis.verdicts import tone
from otel_train._internal.util import wording
from otel_train._internal.version import __version__

_LISTED = 20  # entries of each long list


def page(report: Report, folder: Path) -> str:
    """Links to profiles are relative to `folder`, where the page will be written."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("otel_train._internal.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escaped(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        figures=report.figures,
        plots=plots(report),
        anomalies=report.anomalies_by_step(),
        tiles=list(contents.rows(report)),
        saves=[each for each in report.run.checkpoints() if each.operation == "save"],
        link=lambda path: quote(os.fsencode(Path(os.path.relpath(path, folder)).as_posix())),
        has_gpus=any(rank.reading and rank.reading.gpus for rank in report.run.ranks),
        contents=contents,
        wording=wording,
        tone=tone,
        listed=_LISTED,
        version=__version__,
    )
