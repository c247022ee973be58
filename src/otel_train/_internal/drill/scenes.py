"""The faults, what the report should say of each, and the referee who follows one scene."""

from __future__ import annotations

import re
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from otel_train._internal.drill.ranks import Status
from otel_train._internal.records.folders import RunIndex
from otel_train._internal.records.job.choosing import one_job
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.runs import numbers_in_words
from otel_train._internal.reports.contents import Report
from otel_train._internal.schema import thresholds
from otel_train._internal.util.wording import duration

HANG_SECONDS = 5 * thresholds.STALL_MIN_SECONDS  # that the report has to notice a hang


class Scene(NamedTuple):
    fault: str  # in words, of the culprit
    kind: str  # the right verdict
    culprit: Callable[[int], int]  # from the number of ranks
    seconds: float = 0.0  # that the job trains for, at least
    can_be_held: bool = False


SCENES = {
    "hang": Scene("hangs", "stalled", lambda ranks: ranks - 1, can_be_held=True),
    "slow": Scene("is slow", "straggler", lambda ranks: (ranks - 1) // 2, 4.0, can_be_held=True),
    "nan": Scene("reads a NaN", "diverged", lambda ranks: ranks // 2),
    "kill": Scene("is killed", "killed", lambda ranks: ranks - 1),
}


class Verdict(Struct):
    """The fields of this and of `Outcome` are keys of `--json`, so they can't be renamed."""

    kind: str
    ranks: list[int]


class Reported(Verdict):
    headline: str
    evidence: list[str]


class Outcome(Struct):
    scene: str
    result: Literal["right", "wrong", "unknown"]
    expected: Verdict | None = None
    reported: Reported | None = None
    reason: str | None = None  # why nothing was reported
    records: str | None = None  # the folder, if they were kept


class Referee:
    """Knows that the fault was staged from the job's own output and exit codes, and never from the report."""

    def __init__(self, name: str, ranks: int, hold: float, patience: float, folder: Path) -> None:
        self._name, self._hold, self._patience, self._folder = name, hold, patience, folder
        self._culprit = SCENES[name].culprit(ranks)
        self._expected = Verdict(SCENES[name].kind, [self._culprit])
        self._staged_at: float | None = None
        self._live: Reported | None = None
        self._is_settled = False
        self._mishap: str | None = None
        self.has_trained = False

    def is_over(self, statuses: Sequence[Status], seconds: float) -> bool:
        """`seconds` is the time since the ranks were started."""
        culprit, ended = statuses[self._culprit], [each for each in statuses if each.exit_code is not None]
        self.has_trained = all(each.is_training for each in statuses)
        if self._staged_at is None and culprit.has_staged:
            self._staged_at = seconds
        if self._name == "kill" and culprit.has_staged:
            if culprit.exit_code is not None:
                return True
            ended = []  # its peers may fail before it is seen to be dead
        if failed := [each for each in ended if each.exit_code or self._name in ("hang", "kill")]:
            self._mishap = _exit_in_words(failed)
        elif self._staged_at is None:
            if seconds > self._patience or len(ended) == len(statuses):
                late = [each.rank for each in statuses if not each.is_training] or [self._culprit]
                self._mishap = f"{numbers_in_words(late)} did not get going within {duration(self._patience)}"
        elif self._name == "hang":
            self._follow_hang(statuses)
            return seconds - self._staged_at > max(self._hold, 0 if self._is_settled else HANG_SECONDS)
        elif seconds - self._staged_at > self._hold + self._patience:
            self._mishap = f"the job did not finish within {duration(self._hold + self._patience)}"
        return self._mishap is not None or len(ended) == len(statuses)

    def outcome(self, statuses: Sequence[Status]) -> Outcome:
        """Once every rank has ended. A hang must have been named while it lasted, too."""
        if self._mishap:
            return Outcome(self._name, "unknown", self._expected, reason=self._mishap)
        try:
            reported = self._report(statuses)
        except RecordError:
            return Outcome(self._name, "wrong", self._expected, reason="the job left no record that can be read")
        if self._live and not self._is_right(self._live):
            reported = self._live
        is_right = self._is_right(reported) and (self._name != "hang" or self._live is not None)
        return Outcome(self._name, "right" if is_right else "wrong", self._expected, reported)

    def _follow_hang(self, statuses: Sequence[Status]) -> None:
        """The first verdict that names the same ranks twice running stands. The records are not of one instant."""
        if not self._is_settled:
            try:
                before, self._live = self._live, self._report(statuses)
            except RecordError:
                return
            is_same = before is not None and (before.kind, before.ranks) == (self._live.kind, self._live.ranks)
            # A busy machine may have been rightly found to starve a rank before the hang.
            self._is_settled = is_same and bool(self._live.ranks) and self._live.kind in ("stalled", "desynchronized")

    def _is_right(self, reported: Reported) -> bool:
        return (reported.kind, reported.ranks) == (self._expected.kind, self._expected.ranks)

    def _report(self, statuses: Sequence[Status]) -> Reported:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            write_records(statuses, Path(folder))
            report = Report(one_job(None, RunIndex(Path(folder))))
        # A crowded machine may cost more than the slow rank that was staged.
        staged = (each for each in (report.verdict, *report.findings) if each.gain is None or each.kind == "straggler")
        found = next(staged, report.verdict)
        return Reported(found.kind, found.ranks, found.headline, found.evidence)


def write_records(statuses: Sequence[Status], folder: Path) -> None:
    for name, content in (file for each in statuses for file in each.files.items()):
        if re.fullmatch(r"[\w-]+/\w[\w.-]*", name):  # it has come over the network
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _exit_in_words(ended: Sequence[Status]) -> str:
    first = min(ended, key=lambda each: each.exit_code or 0)  # a signal is more likely the cause than an exception
    if (code := first.exit_code or 0) < 0:
        return f"rank {first.rank} was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"rank {first.rank} exited with code {code}" + f": {first.error}" * bool(first.error)
