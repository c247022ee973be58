"""A report or a comparison as one HTML page, which fetches nothing. Only its plots need a script."""

from __future__ import annotations

import base64
import hashlib
import os
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

from otel_train._internal.diagnosis.verdicts import tone
from otel_train._internal.page import plots
from otel_train._internal.reports import contents
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.learning import code_in_words
from otel_train._internal.reports.speed import profile_in_words
from otel_train._internal.reports.text import escaped
from otel_train._internal.util import wording
from otel_train._internal.version import __version__

_LISTED = 20  # entries of each long list


def of_report(report: Report, folder: Path) -> str:
    """Links to profiles are relative to `folder`, where the page will be written."""
    return _rendered(
        "report.html",
        plots.of_report(report),
        report=report,
        figures=report.figures,
        code=code_in_words(report.run.lead),
        anomalies=report.anomalies_by_step(),
        tiles=list(contents.rows(report)),
        saves=[each for each in report.run.checkpoints() if each.operation == "save"],
        link=lambda path: quote(os.fsencode(Path(os.path.relpath(path, folder)).as_posix())),
        has_gpus=any(rank.reading and rank.reading.gpus for rank in report.run.ranks),
        contents=contents,
        profile_in_words=profile_in_words,
        tone=tone,
    )


def of_comparison(found: Comparison) -> str:
    return _rendered("comparison.html", plots.of_comparison(found), found=found, drawn=plots.DRAWN_RUNS)


def _rendered(template: str, drawn_plots: list[plots.Plot], **values: Any) -> str:
    import jinja2
    from markupsafe import Markup
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escaped(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    ours = (resources.files(__package__) / "templates" / "plots.js").read_text("utf-8")
    scripts = [get_plotlyjs(), ours] if drawn_plots else []
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts)
    return environment.get_template(template).render(
        plots=drawn_plots,
        scripts=list(map(Markup, scripts)),
        allowed_scripts=Markup(" ".join(f"'sha256-{each}'" for each in digests) or "'none'"),
        wording=wording,
        listed=_LISTED,
        version=__version__,
        **values,
    )
