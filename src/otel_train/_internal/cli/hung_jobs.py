"""Decides that a job has hung for long enough, and has its ranks exit."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import msgspec

from otel_train._internal.diagnosis import mismatches, stalls
from otel_train._internal.diagnosis.activity import Activity, activities
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.host.presence import is_alive
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema.record_format import HUNG_SUFFIX, OrderToEnd
from otel_train._internal.schema.settings import variable
from otel_train._internal.util.wording import duration

_NOTICE_SECONDS = 8.0  # a rank looks for the order every 4 s, and then ends its record and its export
KILL_SECONDS = _NOTICE_SECONDS + 10.0


def hang_to_end(run: RecordedRun, limit: float) -> Finding | None:
    running = [each for each in activities(run) if each.rank.state == "running"]
    if not running or min(each.rank.latest.idle + each.rank.silence for each in running) < limit:
        return None
    if any(map(_may_go_on, running)):
        return None
    finding = mismatches.desynchronized(run) or stalls.hang(run) or stalls.hang_after_a_crash(run)
    # A rank whose record is on another machine's disk may be saving.
    return finding if finding and (finding.ranks or len(run.ranks) == run.world_size) else None


def _may_go_on(each: Activity) -> bool:
    if each.still is None or (each.state == "silent" and each.still.phase == "startup"):  # it froze in its set-up
        return False
    # However long a save takes, ending it would lose the work and may leave half a file.
    return each.still.excused or each.still.phase == "checkpoint"


def order_end(run: RecordedRun, finding: Finding, limit: float) -> None:
    reason = f"the job has hung for {duration(limit)} ({variable('end_hung_after')}). {finding.headline}"
    order = msgspec.json.encode(OrderToEnd(reason, time.time() + _NOTICE_SECONDS))
    for rank in run.ranks:
        if rank.state == "running":
            rank.path.with_suffix(HUNG_SUFFIX).write_bytes(order)


def kill_the_rest(run: RecordedRun) -> None:
    """A rank that is frozen or holds the GIL can't obey. One on another machine is left to the launcher."""
    for rank in run.ranks:
        if rank.end is None and rank.header.process and is_alive(rank.header.process):
            with contextlib.suppress(OSError):
                os.kill(rank.header.process[1], signal.SIGKILL)
