"""When Slurm will end the job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from otel_train._internal.host import outsiders
from otel_train._internal.util import background

_UNLIMITED_SECONDS = 360 * 86_400  # Slurm gives a job with no limit a year
_ASK_SECONDS = 600.0  # an administrator may move the limit
_EARLY_SECONDS, _LATE_SECONDS = 2.0, 300.0  # around the limit: Slurm looks twice a minute, and may allow some more


class TimeLimit:
    """Slurm has put it in the environment since 23.02. Before that, and once that time has passed, squeue is asked."""

    def __init__(self) -> None:
        self._answer: tuple[str, int | None] | None = None  # the job, and its end
        self._ask_at = 0.0

    def seconds_left(self, may_ask: bool) -> float | None:
        """Never waits. Only one rank of a job should ask, so as to spare the controller."""
        given, job, now = _given_end(os.environ), os.environ.get("SLURM_JOB_ID", ""), time.time()
        if may_ask and job.isdecimal() and (given is None or given <= now) and now >= self._ask_at:
            self._ask_at = now + _ASK_SECONDS
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                background.start(lambda: self._ask(job), "otel-train-squeue")
        end = self._end()
        return end - now if end is not None and end > now else None

    def is_reached(self) -> bool:
        end = self._end()
        return end is not None and -_EARLY_SECONDS < time.time() - end < _LATE_SECONDS

    def _end(self) -> int | None:
        job, end = self._answer or (None, None)
        if job is None or job != os.environ.get("SLURM_JOB_ID"):
            end = _given_end(os.environ)
        start = _moment(os.environ.get("SLURM_JOB_START_TIME", "")) or time.time()
        return end if end is not None and end - start < _UNLIMITED_SECONDS else None

    def _ask(self, job: str) -> None:
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %e"]
        # A user's own defaults for squeue could filter the job out.
        variables = {name: value for name, value in os.environ.copy().items() if not name.startswith("SQUEUE_")}
        with contextlib.suppress(OSError, ValueError, TypeError):
            listed = outsiders.output_of(outsiders.start(command, variables | {"SLURM_TIME_FORMAT": "%s"}))
            for number, _, end in (line.strip().partition(" ") for line in listed.splitlines()):
                if number == job:  # one task has the id of its whole array, and so lists them all
                    self._answer = job, _moment(end)


def _given_end(environ: Mapping[str, str]) -> int | None:
    return _moment(environ.get("SLURM_JOB_END_TIME", ""))


def _moment(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and len(text) < 20 else None


time_limit = TimeLimit()
