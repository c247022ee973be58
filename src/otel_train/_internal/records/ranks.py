"""What one rank's record holds, with its history thinned to what a plot can show."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import time
from collections import Counter, defaultdict, deque
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from otel_train._internal.host.presence import is_alive
from otel_train._internal.records.arithmetic import mean
from otel_train._internal.records.compact import Array, History, LayerLines, PackedLines, SingleSteps
from otel_train._internal.records.lines import Depth, EarlierProgress, EarlierReading, Lines, RecordError, identity_of
from otel_train._internal.records.logged import Logged
from otel_train._internal.records.renumbering import AS_RECORDED, Numbering
from otel_train._internal.records.windows import Windows
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.record_format import Progress
from otel_train._internal.schema.thresholds import SILENT_SECONDS, WARM_UP_STEPS
from otel_train._internal.util.harmless import shown_text
from otel_train._internal.util.wording import duration

CLOCK_SKEW_SECONDS = 2.0
NO_PROGRESS = Progress(0, 0, 0, 0, None, None, None, None, 0, None, None, *[0] * len(lines.PHASE_COLUMNS))
PAUSES = tuple(phase.name for phase in phases.PHASES if phase.kind == "pause")
GPU_FIGURES = catalog.GPU_UTILIZATION, catalog.GPU_MEMORY_USAGE, catalog.POWER
_NOT_ANOMALIES = (
    catalog.START_EVENT,
    catalog.PEER_WAIT_EVENT,
    catalog.PROFILE_EVENT,
    catalog.MISTAKE_EVENT,
    *catalog.SPEED_EVENTS,
)
_KEPT_STANDSTILLS = 4
_MAX_CRASH_BYTES = 2**18

# Equal for each rank's part of one save or load.
checkpoint_key = attrgetter("step_number", "operation", "path", "error", "stamp", "finite")


class Rank:
    """Any depth gives its totals, and the whole file or its outline all that a verdict needs."""

    def __init__(self, path: Path, depth: Depth = "whole", numbering: Numbering = AS_RECORDED) -> None:
        self.path, self.numbering, self._lines = path, numbering, Lines(path, numbering)
        self.is_read_through = depth in ("whole", "outline")
        self._is_outline = depth == "outline"
        self._whole: Rank | None = None
        self._logged: Logged | None = None
        self._logged_is_current = False
        self.header = self._lines.header
        self.number = self.header.rank
        self.latest = NO_PROGRESS
        self.after_warm_up: Progress | None = None
        self.reading: lines.Reading | None = None  # for the logged values in it, see `whole_reading`
        self._whole_reading: PackedLines[lines.Reading] | None = None
        self.curve_names: list[str] = []  # of the reading's extremes
        self.end: lines.End | None = None
        self.hyperparameters: lines.Attributes = {}
        self._checkpoints = PackedLines(lines.Checkpoint)
        self._later_saves: list[lines.Checkpoint] = []
        self.checkpoints_digest = b""  # the same for ranks that took part in the same saves and loads
        self.nonfinite_save: lines.Checkpoint | None = None  # the first whose weights held a NaN
        self._anomalies = PackedLines(lines.Event)
        self.anomaly_counts: Counter[str] = Counter()  # by name, without `repeats`
        self.profiles: list[lines.Event] = []
        self.repeats: Counter[str] = Counter()
        self.rise_by_progress: dict[Progress, lines.Rise | None] = {}  # for a record that has no judgement of its own
        self.fingerprints: dict[str, str] = {}
        self.code: lines.Code | None = None
        self.later_curves: list[lines.Curves] = []  # than the reading
        self.standstills: deque[lines.Standstill] = deque(maxlen=_KEPT_STANDSTILLS)
        self.replicas: list[lines.Replica] = []
        self.windows, self.work = Windows(), SingleSteps()
        self.sampled, self.usage = PackedLines(lines.Sampled), History(len(lines.Usage.__struct_fields__))
        self.layers, self.digests = LayerLines(), lines.Fingerprints()
        self.gpu_history = History(1 + len(GPU_FIGURES))
        self._history = History(len(Progress._fields))
        self.catch_up(depth)

    def catch_up(self, depth: Depth = "whole") -> None:
        # Check the process before reading, or a run that ends in between would look killed.
        now, alive = time.time(), None if self.end else is_alive(self.header.process)
        for batch in self._lines.unread(depth, briefly=True, wanted=self._wanted_progress):
            self._take(batch)
            self._logged_is_current = False
        if self.reading is not None and self.reading.extremes is None:  # the first release showed more than is safe
            texts = {name: value for name, value in self.hyperparameters.items() if isinstance(value, str)}
            self.hyperparameters |= {name: shown_text(name, text) for name, text in texts.items()}
        saves_before, self._later_saves = self._later_saves, self._saves_beside()
        if self._checkpoints.has_unpacked() or self._later_saves != saves_before:
            self._summarize_checkpoints()
        for each in self._history, self.gpu_history, self._checkpoints, self._anomalies, self.sampled, self.usage:
            each.pack()
        if self.number and self.is_read_through:  # the first rank's logged values are nearly always asked for
            self._pack_reading()
        self.is_alive = alive  # None where its process can't be seen from here
        self.silence = now - self.ended  # seconds since it last wrote
        self.is_cut = os.path.exists(self.path.with_suffix(lines.CUT_SUFFIX))  # so its silence shows nothing
        running = self.silence < SILENT_SECONDS if alive is None else alive
        self.state = self.end.state if self.end else "running" if running else "unknown" if self.is_cut else "killed"

    @property
    def checkpoints(self) -> list[lines.Checkpoint]:
        """In order of start. Each call unpacks them."""
        return sorted(self._checkpoints.all() + self._later_saves, key=attrgetter("start"))

    @property
    def anomalies(self) -> list[lines.Event]:
        """Each call unpacks them."""
        return self._anomalies.all()

    @property
    def is_slow_start(self) -> bool:
        return self.path.name.endswith(lines.STARTING_SUFFIX)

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

    @property
    def has_curves(self) -> bool:
        return bool(self.later_curves) or (self.reading is not None and self.reading.extremes is not None)

    def logged(self) -> Logged:
        """The first call reads the file once more."""
        if self._logged is None or self._logged.has_curves != self.has_curves:
            self._logged = Logged(Lines(self.path, self.numbering), self.start_step, self.has_curves)
            self._logged_is_current = False
        if not self._logged_is_current:
            self._logged.catch_up()
            self._logged_is_current = True
        return self._logged

    def column(self, field: str) -> Array:
        """The history of one field of the progress lines. An outline lacks it, so the file is then read once more."""
        if self._is_outline:
            self._whole = self._whole or Rank(self.path, "whole", self.numbering)
            if self._whole.latest.time < self.latest.time:
                self._whole.catch_up()
            return self._whole.column(field)
        return self._history.column(Progress._fields.index(field))

    def whole_reading(self) -> lines.Reading | None:
        """The reading with its logged values and their extremes, which `reading` may lack. Each call unpacks them."""
        return self._whole_reading.all()[0] if self._whole_reading else self.reading

    def value(self, metric: catalog.Metric) -> float | None:
        return value_in(self.reading.points, metric) if self.reading else None

    def info(self, attribute: str) -> Any:
        """An attribute of `training.run.info`."""
        return self.reading.info.get(attribute) if self.reading else None

    def events(self, name: str) -> list[lines.Event]:
        return [event for event in self.anomalies if event.name == name] if self.anomaly_counts[name] else []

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

    def crashed_at(self) -> float:
        """When that was written, or 0."""
        with contextlib.suppress(OSError):
            return self.path.with_suffix(lines.CRASH_SUFFIX).stat().st_mtime
        return 0.0

    def damage(self) -> list[str]:
        cut = self._lines.cut and self.state != "running"
        found = [self._lines.damage(), "the last line is cut short" if cut else None]
        if self.is_cut:
            found.append("the rank could not write all its lines; its stderr says why")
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
                recorded = self._checkpoints.all()
                return [save for save in saves if save not in recorded]
        return []

    def _summarize_checkpoints(self) -> None:
        """While reading, which is done on several cores, so that the diagnosis need not unpack every rank's."""
        found = self.checkpoints
        self.checkpoints_digest = hashlib.sha256(msgspec.json.encode(list(map(checkpoint_key, found)))).digest()
        self.nonfinite_save = next((each for each in found if each.finite is False), None)

    def _pack_reading(self) -> None:
        """As objects, a few hundred logged values take as much memory as all the rest of a rank."""
        if (reading := self.reading) and reading.extremes and not self._whole_reading:
            self._whole_reading = PackedLines(lines.Reading)
            self._whole_reading.extend([reading])
            self._whole_reading.pack()
            points = [point for point in reading.points if point[0] != catalog.SCALAR.name]
            self.reading = msgspec.structs.replace(reading, points=points, extremes={})

    def _wanted_progress(self) -> slice:
        return self._history.wanted() if self.after_warm_up else slice(None)

    def _take(self, batch: list[lines.Line]) -> None:
        of: defaultdict[type, list[Any]] = defaultdict(list)
        for line in batch:
            of[type(line)].append(line)
        if rows := of[EarlierProgress][0].rows if of[EarlierProgress] else of[Progress]:
            self.latest = rows[-1]
            self.after_warm_up = self.after_warm_up or next((row for row in rows if row.steps >= WARM_UP_STEPS), None)
            self._history.extend(rows)
        if of[lines.Reading]:
            self.reading, self._whole_reading = of[lines.Reading][-1], None
            self.curve_names = list(self.reading.extremes or ())
            after = itertools.takewhile(lambda line: line is not self.reading, reversed(batch))
            self.later_curves = [line for line in after if type(line) is lines.Curves][::-1]
        else:
            self.later_curves += of[lines.Curves]
        readings = [each for each in of[EarlierReading] + of[lines.Reading] if each.gpus]
        self.gpu_history.extend([(each.time, *(_mean_of(each.gpus, it) for it in GPU_FIGURES)) for each in readings])
        self.profiles += [event for event in of[lines.Event] if event.name == catalog.PROFILE_EVENT]
        self._anomalies.extend(anomalies := [event for event in of[lines.Event] if event.name not in _NOT_ANOMALIES])
        self.anomaly_counts.update(event.name for event in anomalies)
        for repeats in of[lines.Repeats]:
            self.repeats[repeats.name] += len(repeats.steps)
        self._checkpoints.extend(of[lines.Checkpoint])
        self.windows.extend(of[lines.Window])
        self.work.extend(of[lines.Work])
        self.sampled.extend(of[lines.Sampled])
        self.usage.extend(list(map(msgspec.structs.astuple, of[lines.Usage])))
        self.standstills += of[lines.Standstill]
        self.replicas += of[lines.Replica]
        self.layers.extend(of[lines.Layers])
        for each in of[lines.Fingerprints]:
            self.digests = msgspec.structs.replace(each, inputs=self.digests.inputs | each.inputs)
        if of[lines.Hyperparameters]:
            self.hyperparameters = of[lines.Hyperparameters][-1].values
            self.fingerprints = of[lines.Hyperparameters][-1].fingerprints
        self.code, self.end = [self.code, *of[lines.Code]][-1], [self.end, *of[lines.End]][-1]


def value_in(points: list[lines.Point], metric: catalog.Metric) -> float | None:
    """The value of a metric that has one point and is never negative; None if it is absent or out of range."""
    value = next((value for name, value, _ in points if name == metric.name), None)
    return value if value is not None and 0 <= value < 1e40 else None


def _mean_of(gpus: list[lines.Gpu], metric: catalog.Metric) -> float | None:
    return mean([value for gpu in gpus if (value := value_in(gpu.points, metric)) is not None])
