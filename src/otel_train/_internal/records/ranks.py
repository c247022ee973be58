"""What one rank's record holds, with its history thinned to what a plot can show."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, deque
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_train._internal.host.presence import is_alive
from otel_train._internal.records.arithmetic import mean
from otel_train._internal.records.lines import Depth, Lines, RecordError, identity_of
from otel_train._internal.records.windows import Windows
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.record_format import Progress
from otel_train._internal.schema.thresholds import DIVERGED_MIN_LOSSES, SILENT_SECONDS, WARM_UP_STEPS
from otel_train._internal.util.wording import duration

Array = NDArray[np.float64]

CLOCK_SKEW_SECONDS = 2.0
NO_PROGRESS = Progress(0, 0, 0, 0, None, None, None, None, 0, None, None, *[0] * len(lines.PHASE_COLUMNS))
PAUSES = tuple(phase.name for phase in phases.PHASES if phase.kind == "pause")
GPU_FIGURES = catalog.GPU_UTILIZATION, catalog.GPU_MEMORY_USAGE, catalog.POWER
_MAX_ROWS = 512
_NUMEROUS = {Progress, lines.Checkpoint, lines.Epoch, lines.Evaluation, lines.Window}  # too many for `_take`
_NOT_ANOMALIES = catalog.START_EVENT, catalog.PEER_WAIT_EVENT
_KEPT_STANDSTILLS = 4
_MAX_CRASH_BYTES = 2**18


class History:
    """A bounded table that keeps evenly spaced rows, and always the latest."""

    def __init__(self, width: int) -> None:
        self._rows: Array = np.empty((0, width))
        self._last: list[Sequence[Any]] = []
        self._stride, self._seen = 1, 0

    def extend(self, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            while (self._seen + len(rows)) > _MAX_ROWS * self._stride:
                self._rows, self._stride = self._rows[::2], self._stride * 2
            self._rows = self._with(rows[-self._seen % self._stride :: self._stride])
            self._seen += len(rows)
            self._last = [rows[-1]] if (self._seen - 1) % self._stride else []

    def columns(self) -> Array:
        """Unknown values are NaN."""
        return self._with(self._last).T

    def _with(self, rows: Sequence[Sequence[Any]]) -> Array:
        return np.concatenate([self._rows, np.array(rows, dtype=float)]) if rows else self._rows


class Rank:
    """Any depth gives its totals, and only the whole file its history."""

    def __init__(self, path: Path, depth: Depth = "whole") -> None:
        self.path, self._lines = path, Lines(path)
        self.header = self._lines.header
        self.number = self.header.rank
        self.latest = NO_PROGRESS
        self.after_warm_up: Progress | None = None
        self.reading: lines.Reading | None = None
        self.end: lines.End | None = None
        self.hyperparameters: lines.Attributes = {}
        self._checkpoints: list[lines.Checkpoint] = []
        self.anomalies: list[lines.Event] = []
        self.profiles: list[lines.Event] = []
        self.repeats: Counter[str] = Counter()
        self.early_losses: list[float] = []  # of the first steps
        self.code: lines.Code | None = None
        self.later_curves: list[lines.Curves] = []  # than the reading
        self.standstills: deque[lines.Standstill] = deque(maxlen=_KEPT_STANDSTILLS)
        self.replicas: list[lines.Replica] = []
        self.windows = Windows()
        self.gpu_history = History(1 + len(GPU_FIGURES))
        self._history = History(len(Progress._fields))
        self.catch_up(depth)

    def catch_up(self, depth: Depth = "whole") -> None:
        # Check the process before reading, or a run that ends in between would look killed.
        now, alive = time.time(), None if self.end else is_alive(self.header.process)
        for batch in self._lines.unread(depth):
            self._progress([line for line in batch if type(line) is Progress])
            self._checkpoints += [line for line in batch if type(line) is lines.Checkpoint]
            self.windows.extend([line for line in batch if type(line) is lines.Window])
            for line in [line for line in batch if type(line) not in _NUMEROUS]:
                self._take(line)
        self.checkpoints = sorted(self._checkpoints + self._saves_beside(), key=attrgetter("start"))
        self.is_alive = alive  # None where its process can't be seen from here
        self.silence = now - self.ended  # seconds since it last wrote
        running = self.silence < SILENT_SECONDS if alive is None else alive
        self.state = self.end.state if self.end else "running" if running else "killed"

    @property
    def started(self) -> float:
        return self.reading.started if self.reading else self.header.started

    @property
    def elapsed(self) -> float:
        return max(self.latest.time, self.end.time if self.end else 0.0)

    @property
    def ended(self) -> float:
        """When it ended or last wrote, in seconds since 1970."""
        return self.started + self.elapsed

    @property
    def start_step(self) -> int:
        return max(0, self.latest.step - self.latest.steps)

    @property
    def devices(self) -> int:
        return self.reading.devices if self.reading else 1

    def column(self, field: str) -> Array:
        """The history of one field of the progress lines."""
        found: Array = self._history.columns()[Progress._fields.index(field)]
        return found

    def value(self, metric: catalog.Metric) -> float | None:
        return value_in(self.reading.points, metric) if self.reading else None

    def info(self, attribute: str) -> Any:
        """An attribute of `training.run.info`."""
        return self.reading.info.get(attribute) if self.reading else None

    def events(self, name: str) -> list[lines.Event]:
        return [event for event in self.anomalies if event.name == name]

    def was_deleted(self) -> bool:
        return self._lines.was_deleted()

    def has_damaged_lines(self) -> bool:
        return self._lines.damaged > 0

    def may_have_lost_its_end(self) -> bool:
        return self.end is None and self._lines.ends_damaged

    def crash_report(self) -> str:
        """What `faulthandler` wrote at a fatal signal, if anything."""
        with contextlib.suppress(OSError):
            if self.end is None and (path := self.path.with_suffix(lines.CRASH_SUFFIX)).is_file():
                with path.open(errors="replace") as file:
                    return file.read(_MAX_CRASH_BYTES)
        return ""

    def damage(self) -> list[str]:
        cut = self._lines.cut and self.state != "running"
        found = [self._lines.damage(), "the last line is cut short" if cut else None]
        if self.header.begun_again is not None:
            found.append(
                f"it was deleted during the run, and has no history before {duration(self.header.begun_again)}"
            )
        if self.latest is NO_PROGRESS and self.state != "running":
            found.append("it has no figures")
        return [f"{self.path.name}: {each}" for each in found if each]

    def _saves_beside(self) -> list[lines.Checkpoint]:
        """The latest saves that the record had no room for. A second file has them until the rank ends."""
        with contextlib.suppress(RecordError):
            beside = None if self.end else Lines(self.path.with_suffix(lines.SAVES_SUFFIX))
            if beside and identity_of(beside.header) == identity_of(self.header):
                saves = [line for batch in beside.unread() for line in batch if type(line) is lines.Checkpoint]
                return [save for save in saves if save not in self._checkpoints]
        return []

    def _progress(self, rows: list[Progress]) -> None:
        if rows:
            self.latest = rows[-1]
            self.after_warm_up = self.after_warm_up or next((row for row in rows if row.steps >= WARM_UP_STEPS), None)
            self._history.extend(rows)

    def _take(self, line: lines.Line) -> None:
        if isinstance(line, lines.Step):
            if line.loss is not None and len(self.early_losses) < DIVERGED_MIN_LOSSES:
                self.early_losses.append(line.loss)
        elif isinstance(line, lines.Curves):
            self.later_curves.append(line)
        elif isinstance(line, lines.Reading):
            self.reading, self.later_curves = line, []
            if line.gpus:
                self.gpu_history.extend([(line.time, *(_mean_of(line.gpus, metric) for metric in GPU_FIGURES))])
        elif isinstance(line, lines.Event) and line.name not in _NOT_ANOMALIES:
            (self.profiles if line.name == catalog.PROFILE_EVENT else self.anomalies).append(line)
        elif isinstance(line, lines.Repeats):
            self.repeats[line.name] += len(line.steps)
        elif isinstance(line, lines.Standstill):
            self.standstills.append(line)
        elif isinstance(line, lines.Replica):
            self.replicas.append(line)
        elif isinstance(line, lines.Hyperparameters):
            self.hyperparameters = line.values
        elif isinstance(line, lines.Code):
            self.code = line
        elif isinstance(line, lines.End):
            self.end = line


def value_in(points: list[lines.Point], metric: catalog.Metric) -> float | None:
    """The value of a metric that has one point and is never negative; None if it is absent or out of range."""
    value = next((value for name, value, _ in points if name == metric.name), None)
    return value if value is not None and 0 <= value < 1e40 else None


def _mean_of(gpus: list[lines.Gpu], metric: catalog.Metric) -> float | None:
    return mean([value for gpu in gpus if (value := value_in(gpu.points, metric)) is not None])
