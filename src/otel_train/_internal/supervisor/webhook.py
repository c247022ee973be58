"""A run's findings and its end as messages that Slack, Discord and any other webhook accept."""

from __future__ import annotations

import dataclasses
import html
import http.client
import json
import time
import urllib.error
from typing import Any

from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.posting import RETRYABLE, post
from otel_train._internal.util.wording import duration

_MAX_CHARACTERS = 1900  # Discord takes 2,000
_TIMEOUT_SECONDS = 10.0
_WAITS_SECONDS = 0.0, 1.0, 5.0


class NotPosted(Exception):
    """Its text never has the URL."""


def about_finding(run: RecordedRun, finding: Finding) -> dict[str, Any]:
    return _message(run, "finding", run.state, _title(run), [finding])


def about_end(run: RecordedRun, state: str, findings: list[Finding]) -> dict[str, Any]:
    title = f"{_title(run)} {state} after {duration(run.elapsed)}, at step {run.step:,}"
    return _message(run, "end", state, title, findings)


def send(url: str, message: dict[str, Any]) -> None:
    for wait in _WAITS_SECONDS:
        time.sleep(wait)
        try:
            post(url, json.dumps(message).encode(), {"content-type": "application/json"}, _TIMEOUT_SECONDS)
            return
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
            if error.code not in RETRYABLE:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__
    raise NotPosted(cause)


def _title(run: RecordedRun) -> str:
    header, owner = run.lead.header, run.lead.info(catalog.OWNER)
    details = [header.run_id, header.job and f"job {header.job}", owner and f"of {owner}"]
    return f"Run {header.name} ({', '.join(filter(None, details))})"


def _message(run: RecordedRun, event: str, state: str, title: str, findings: list[Finding]) -> dict[str, Any]:
    lines = [title]
    for finding in findings:
        lines += [finding.headline, *(f"  {each}" for each in (*finding.evidence, finding.advice) if each)]
    # In a code block, a name is no link, mention or markup.
    shown = "\n".join(printable(line, 400) for line in lines).replace("`", "'")[:_MAX_CHARACTERS]
    return {
        "text": f"```\n{html.escape(shown, quote=False)}\n```",
        "content": f"```\n{shown}\n```",
        "allowed_mentions": {"parse": []},
        "otel_train": {
            "event": event,
            "id": run.lead.header.run_id,
            "name": run.lead.header.name,
            "state": state,
            "step": run.step,
            "findings": [dataclasses.asdict(each) for each in findings],
        },
    }
