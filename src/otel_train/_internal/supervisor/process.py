"""The process that follows a run's records for the webhook and for `OTEL_TRAIN_END_HUNG_AFTER`. A rank starts it."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.verdicts import diagnose, tone
from otel_train._internal.host.job.attempts import host_name
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema.settings import variable
from otel_train._internal.supervisor import hung_jobs, webhook
from otel_train._internal.supervisor.protocol import END_POSTED, Instructions
from otel_train._internal.util.diagnostics import described

_POLL_SECONDS, _VERDICT_SECONDS = 0.25, 2.0
_REST_FACTOR = 20  # times what a look at the records took, so that a big job's supervisor uses 5% of a core
_NO_RECORD_SECONDS = 10.0
_PEERS_SECONDS = 1.5  # for the other ranks' ends, within the exit timeout of the rank that waits for us
_HOLD_SECONDS = {"bad": 3.0, "warning": 60.0}  # that a finding must last, by its tone: early ones often pass
_MAX_FINDINGS, _LATEST_LAUNCHES = 20, 3


class Supervisor:
    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._sender = ThreadPoolExecutor(1)  # a webhook that hangs must not keep a hung job alive
        self._found_at: dict[tuple[str, tuple[int, ...]], float] = {}
        self._posted: set[tuple[str, tuple[int, ...]]] = set()
        self._posted_end: str | None = None
        self._verdict_due = 0.0
        self._kill_at = self._own_rank_ended_at = math.inf

    def follow(self) -> None:
        run, seen_at = None, time.monotonic()
        with self._sender:
            while time.monotonic() - seen_at < _NO_RECORD_SECONDS:
                began = time.process_time()
                if (run := self._read(run)) is not None:
                    if not self._look(run):
                        return
                    seen_at = time.monotonic()
                time.sleep(
                    min(max(_POLL_SECONDS, (time.process_time() - began) * _REST_FACTOR), _NO_RECORD_SECONDS / 2)
                )

    def _read(self, run: RecordedRun | None) -> RecordedRun | None:
        try:
            if run is not None:
                run.catch_up()
                return run
            # With a fixed id, the folder has earlier launches too, and perhaps a later one already.
            launches = map(RecordedRun, RunIndex(Path(self._instructions.folder)).runs[::-1][:_LATEST_LAUNCHES])
            return next(filter(self._own_rank, launches), None)
        except RecordError:  # it is not written yet, or was a slow start's and has been withdrawn
            return None

    def _own_rank(self, run: RecordedRun) -> Rank | None:
        here = [rank for rank in run.ranks if rank.header.host == host_name(os.environ) and rank.header.process]
        return next((r for r in here if r.header.process and r.header.process[1] == self._instructions.pid), None)

    def _look(self, run: RecordedRun) -> bool:
        """False once the run is over."""
        now, own = time.monotonic(), self._own_rank(run)
        if run.state != "running":
            self._post_end(run, run.state)
            return False
        if own is not None and own.end is not None and self._posted_end is None:
            self._own_rank_ended_at = min(self._own_rank_ended_at, now)
            if now - self._own_rank_ended_at > _PEERS_SECONDS:
                self._post_end(run, own.state)
        if now >= self._kill_at:
            hung_jobs.kill_the_rest(run)
            self._kill_at, self._verdict_due = math.inf, now + hung_jobs.KILL_SECONDS  # in case a rank has refused
        if now >= self._verdict_due and self._kill_at == math.inf:  # what follows the order to end is our own doing
            began = time.process_time()
            self._post_findings(run, now)
            limit = self._instructions.end_hung_after
            if limit is not None and (hang := hung_jobs.hang_to_end(run, limit)):
                hung_jobs.order_end(run, hang, limit)
                self._kill_at = now + hung_jobs.KILL_SECONDS
            self._verdict_due = now + max(_VERDICT_SECONDS, (time.process_time() - began) * _REST_FACTOR)
        return True

    def _post_findings(self, run: RecordedRun, now: float) -> None:
        if self._instructions.webhook_url is None:
            return
        found = {_key(each): each for each in diagnose(run)[0] if each.kind not in ("healthy", "unknown")}
        self._found_at = {key: self._found_at.get(key, now) for key in found}
        for key, finding in found.items():
            has_lasted = now - self._found_at[key] >= _HOLD_SECONDS[tone(finding)]
            if has_lasted and key not in self._posted and len(self._posted) < _MAX_FINDINGS and _is_ours(run, finding):
                self._posted.add(key)
                self._sender.submit(self._send, webhook.about_finding(run, finding))

    def _post_end(self, run: RecordedRun, state: str) -> None:
        """Again only if the other ranks have changed the outcome since."""
        if state != self._posted_end and self._instructions.webhook_url is not None:
            findings = diagnose(run)[0]
            if any(_is_ours(run, each) for each in findings):
                self._posted.update(map(_key, findings))
                self._sender.submit(self._send, webhook.about_end(run, state, findings))
        self._posted_end = state
        self._sender.submit(_say, END_POSTED)

    def _send(self, message: dict[str, Any]) -> None:
        try:
            webhook.send(self._instructions.webhook_url or "", message)
        except webhook.NotPosted as error:
            _say(f"the webhook did not take a message ({error}); check {variable('webhook_url')}")


def _key(finding: Finding) -> tuple[str, tuple[int, ...]]:
    return finding.kind, tuple(finding.ranks)


def _is_ours(run: RecordedRun, finding: Finding) -> bool:
    """Where each machine has its own disk it has its own supervisor, and they must not all say the same."""
    return bool(finding.ranks) or run.ranks[0].number == 0


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the rank has gone
        os.write(sys.stdout.fileno(), f"{line}\n".encode())


def main() -> None:
    instructions = msgspec.json.decode(sys.stdin.buffer.readline(), type=Instructions)
    try:
        Supervisor(instructions).follow()
    except Exception as error:
        _say(f"nothing watches this run for the webhook or a hang any more ({described(error)})")


if __name__ == "__main__":
    main()
