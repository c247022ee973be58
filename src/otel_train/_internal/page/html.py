"""Fills the pages' templates, for a file that stands alone and for the server alike. Only the plots need a script."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from otel_train._internal.diagnosis.verdicts import tone
from otel_train._internal.page import plots
from otel_train._internal.page.traces import Detail
from otel_train._internal.reports import contents
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.learning import code_in_words
from otel_train._internal.reports.speed import profile_in_words
from otel_train._internal.reports.text import escaped
from otel_train._internal.util import wording
from otel_train._internal.version import __version__

PLOT_SCRIPTS = "plotly.js", "view.js", "scales.js", "drawing.js", "plots.js"
POLICY = "default-src 'none'; base-uri 'none'; style-src 'unsafe-inline'; img-src data: blob:"
_LISTED = 20  # entries of each long list


def of_report(report: Report, detail: Detail, link: Callable[[str], str] | None, **frame: Any) -> str:
    """`link` gives the address of a profile's file. `frame` has what the template that is named in it needs."""
    return rendered(
        "report.html",
        plots=plots.of_report(report, detail),
        report=report,
        figures=report.figures,
        code=code_in_words(report.run.lead),
        anomalies=report.anomalies_by_step(),
        tiles=list(contents.rows(report)),
        saves=[(each, save) for each in report.job.attempts for save in each.run.saves()],
        link=link,
        has_gpus=any(rank.reading and rank.reading.gpus for rank in report.run.ranks),
        **frame,
    )


def of_comparison(found: Comparison, detail: Detail, **frame: Any) -> str:
    return rendered("comparison.html", plots=plots.of_comparison(found, detail), found=found, **frame)


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def script(name: str) -> str:
    if name == "plotly.js":
        from plotly.offline import get_plotlyjs

        return str(get_plotlyjs())
    return (resources.files(__package__) / "scripts" / name).read_text("utf-8")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escaped(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_function"] = lambda data, **_: msgspec.json.encode(data).decode()
    environment.globals.update(
        contents=contents,
        drawn=plots.DRAWN_RUNS,
        listed=_LISTED,
        profile_in_words=profile_in_words,
        tone=tone,
        version=__version__,
        wording=wording,
    )
    return environment
