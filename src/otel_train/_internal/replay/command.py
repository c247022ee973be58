"""The `replay` command: sends a recorded run to an OTLP endpoint, with its original times."""

from __future__ import annotations

import random
import time
from argparse import Namespace
from collections import Counter

from otel_train._internal.records.folders import RunIndex, find
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.replay import otlp
from otel_train._internal.replay.requests import RankRequests
from otel_train._internal.reports.text import escaped, tell
from otel_train._internal.util.wording import counted

_NOUNS = {"METRICS": "metric point", "TRACES": "span", "LOGS": "event"}
_WAITS_SECONDS = 0.5, 1.0, 2.0
_LONGEST_WAIT_SECONDS = 120.0


def replay(options: Namespace) -> int:
    run = RecordedRun(find(options.run, RunIndex(options.dir)))  # read in full first, so a bad record sends nothing
    if not (endpoints := otlp.endpoints()):
        raise RecordError("there is nowhere to send it; set OTEL_EXPORTER_OTLP_ENDPOINT")
    for each in run.missing():
        tell(each)
    sent: Counter[str] = Counter()
    for rank in run.ranks:
        for signal, request, count in RankRequests(rank).requests():
            if (endpoint := endpoints.get(signal)) is None:
                continue
            try:
                _send(endpoint, request)
            except otlp.NotAccepted as error:
                what = f"rank {rank.number}'s {_NOUNS[signal]}s over {endpoint.protocol}"
                tell(f"{endpoint.shown} did not accept {what}: {error}")
                switch_off = f"set OTEL_{signal}_EXPORTER=none to leave them out"
                hint = switch_off if error.unknown_there else "try `otel-train doctor`"
                tell(f"accepted before that: {_in_words(sent)}; {hint}")
                return 1
            sent[signal] += count
    print(escaped(f"Accepted from run {run.lead.header.run_id}: {_in_words(sent)}"))
    return 0


def _send(endpoint: otlp.Endpoint, request: object) -> None:
    for seconds in _WAITS_SECONDS:
        try:
            return endpoint.send(request)
        except otlp.NotAccepted as error:
            if not error.is_retryable or (error.retry_after or 0.0) > _LONGEST_WAIT_SECONDS:
                raise
            time.sleep(error.retry_after or seconds * random.uniform(0.8, 1.2))
    return endpoint.send(request)


def _in_words(sent: Counter[str]) -> str:
    return ", ".join(counted(sent[signal], noun) for signal, noun in _NOUNS.items() if sent[signal]) or "nothing"
