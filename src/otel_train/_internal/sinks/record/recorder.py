"""Decides what goes into a rank's record, so that a week of any run fits in 50 MB."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import msgspec

from otel_train._internal.core.figures.curves import Point
from otel_train._internal.core.health.anomalies import Anomaly
from otel_train._internal.core.intervals import AnyInterval, Checkpoint, Epoch, Step
from otel_train._internal.core.saves.latest import LatestSaves
from otel_train._internal.core.stalls.watchdog import Standstill
from otel_train._internal.host.code import LONGEST_WAIT_SECONDS
from otel_train._internal.host.endings import Ending
from otel_train._internal.schema import catalog
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.thresholds import IDLE_PAGE_SECONDS
from otel_train._internal.sinks.durations import Buckets, StepTimes
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.otel.spans import WallClock
from otel_train._internal.sinks.record import lines as record_lines
from otel_train._internal.sinks.record.fingerprints import fingerprints, of_training
from otel_train._internal.sinks.sink import Event, Update, event_of
from otel_train._internal.sinks.thinning import StepThinning
from otel_train._internal.util.rate_limit import RateLimit

_PROGRESS_LINES = 300  # a short run has them closer, for its plots
_MAX_REPEATS_IN_LINE = 10_000
_MAX_POINTS_IN_LINE = 2000
_MAX_UNCOUNTED_STEPS = 2000
# Bytes at first, and bytes a second. With the progress lines, the curves and each kind of anomaly, a week has 50 MB.
_BUDGETS = {"reading": (1_000_000, 9.0), "step": (300_000, 2.0), "checkpoint": (300_000, 3.0), "other": (300_000, 2.0)}
_BUDGETS["standstill"] = _BUDGETS["layers"] = 300_000, 1.0
_STAGE = attrgetter("activity", "is_long", "is_overdue")  # of a standstill
_ANOMALY_BUDGET = 200_000, 1.0


class LineFile(Protocol):
    def append(self, lines: bytes) -> None: ...
    def close(self) -> None: ...
    def cut(self) -> None: ...
    def discard(self) -> None: ...


class Recorder:
    name = "the run's record"

    def __init__(self, file: LineFile, gauges: Gauges, run_start: float, clock: WallClock) -> None:
        self._file, self._gauges, self._run_start, self._clock = file, gauges, run_start, clock
        self._unwritten = bytearray()
        self._budgets = defaultdict(
            lambda: RateLimit(*_ANOMALY_BUDGET), {k: RateLimit(*v) for k, v in _BUDGETS.items()}
        )
        self._thinning = StepThinning("auto", spacing=60.0)
        self._durations: list[float] = []
        self._step_seconds = 0.0
        self._step_times = StepTimes()
        self._buckets: dict[tuple[str, str | None], Buckets] = {}
        self._repeats: defaultdict[str, list[int]] = defaultdict(list)
        self._progress_due = self._reading_due = 0.0
        self._outline: tuple[Any, ...] = ()
        self._hyperparameters = 0
        self._curves: dict[str, list[Point]] = {}  # the points that go with the next progress line
        self._saves = LatestSaves()
        self._essentials: dict[str, lines.Line] = {}  # the latest reading and the like, and each kind's first event
        self._header = record_lines.header(gauges.identity, self._started())
        self._standstill: Standstill | None = None  # the one that the record has open
        self._put(self._header)
        self._put(record_lines.progress(gauges.figures, 0.0))
        self._flush()  # or a rank that dies in its first steps would leave nothing

    def write(self, update: Update) -> None:
        try:
            self._write(update)
        except Exception:  # this sink is about to be switched off
            self._file.cut()
            self._file.close()
            raise

    def _write(self, update: Update) -> None:
        for event in update.events:
            self._event(event)
        self._add(update.intervals, update.durations)
        self._report(update.anomalies)
        self._unwritten += _encoder.encode_lines(map(record_lines.window, update.windows))
        for replica in update.replicas:
            self._put(record_lines.replica(replica, self._gauges.figures.step_number))
        for layers in update.layers:
            budget = self._budgets["layers"] if layers.near_trouble else None
            if budget is None or budget.has_room(update.at):
                self._put(record_lines.layers(layers), budget)
        if update.speed is not None:
            self._unwritten += _encoder.encode_lines(record_lines.speed(update.speed))
        if update.digests is not None:
            self._put(of_training(update.digests))
        for name, points in update.curves.items():
            self._curves.setdefault(name, []).extend(points)
        if update.withdrawn:
            self._file.discard()
        elif update.end is not None:
            self._show_standstill(update.at)
            self._close(update.end.ending)
        elif update.figures is not None:
            self._show(update.at, update.is_due)

    def new_beginning(self) -> list[bytes]:
        """The lines that a verdict needs, for a record that has been deleted. Called on the file's own thread."""
        header = msgspec.structs.replace(self._header, begun_again=record_lines.rounded(self._gauges.figures.elapsed))
        unwritten = self._saves.unwritten()
        saves = [record_lines.span(each, self._run_start) for each in self._saves.every.copy() if each not in unwritten]
        return [_encoded(line) for line in (header, *self._essentials.copy().values(), *saves)]

    def unwritten_saves(self) -> bytes:
        """Checkpoints that were over the budget, as a side file that survives a kill. Empty with none."""
        saves = [record_lines.span(each, self._run_start) for each in self._saves.unwritten()]
        return b"".join(map(_encoded, [self._header, *saves])) if saves else b""

    def _event(self, event: Event, budget: RateLimit | None = None) -> None:
        time = record_lines.rounded(event.at - self._run_start)
        line = lines.Event(time, event.name, event.step_number, event.severity, event.text, {**event.attributes})
        self._essentials.setdefault(event.name, line)
        self._put(line, budget)

    def _add(self, intervals: Iterable[AnyInterval], steady: Sequence[float]) -> None:
        wants, durations = self._thinning.wants, self._durations
        for interval in intervals:
            if type(interval) is Step:
                if interval.error is None:
                    durations.append(interval.duration / interval.count)
                    self._step_seconds += interval.duration - interval.stalled
                if wants(interval):
                    self._span(interval, "step")
                if interval.nonfinite or interval.spike:
                    self._put_saves(self._saves.take_before_bad_loss(interval.end, interval.nonfinite))
            elif isinstance(interval, Checkpoint):
                self._time(interval, catalog.CHECKPOINT_DURATION, interval.operation)
                self._checkpoint(interval)
            else:
                if isinstance(interval, Epoch):
                    self._time(interval, catalog.EPOCH_DURATION, None)
                self._span(interval, "other")
        durations += steady
        self._step_seconds += sum(steady)
        if len(durations) >= _MAX_UNCOUNTED_STEPS:
            self._count_steps()

    def _report(self, anomalies: Iterable[Anomaly]) -> None:
        for anomaly in anomalies:
            # By severity too, so that a GPU's throttling leaves room for its loss.
            if (budget := self._budgets[f"{anomaly.event} {anomaly.severity}"]).has_room(anomaly.at):
                self._event(event_of(anomaly, self._gauges.identity.rank), budget)
            else:
                self._repeats[anomaly.event].append(anomaly.step_number)

    def _show(self, now: float, is_due: bool) -> None:
        figures = self._gauges.figures
        elapsed, health = figures.elapsed, figures.health
        # A change in any of these is written at once.
        known = figures.planned_steps, figures.sources, figures.withdrawn, figures.peak, figures.overall.steps is None
        rise = health.rise and health.rise.kind
        mistakes = [each.cause for each in health.mistakes]
        outline = *known, len(health.first_anomalies), health.stalled, rise, mistakes, self._started()
        reading = (elapsed >= self._reading_due or outline != self._outline) and self._budgets["reading"].has_room(now)
        if self._show_standstill(now) or reading or is_due or elapsed >= self._progress_due:
            self._progress()
        if reading:
            self._outline = outline
            self._reading()
        self._put_code(0.0)
        self._flush()

    def _show_standstill(self, now: float) -> bool:
        """Whether there was a change to write. Past the budget, only a long standstill is."""
        figures, budget = self._gauges.figures, self._budgets["standstill"]
        still = figures.health.standstill
        still = None if still and still.is_early else still
        is_open = still and self._standstill and still.since == self._standstill.since
        if still and self._standstill and is_open:
            is_news = _STAGE(still) != _STAGE(self._standstill)
            still = still if is_news or budget.has_room(now) else self._standstill
        elif still and not budget.has_room(now):
            still = still if now - still.since > IDLE_PAGE_SECONDS else None
        if still is self._standstill:
            return False
        self._standstill = still
        moving = lines.Standstill(record_lines.rounded(figures.elapsed - figures.health.idle_time))
        self._essentials["standstill"] = record_lines.standstill(still, self._run_start) if still else moving
        self._put(self._essentials["standstill"], budget)
        return True

    def _close(self, ending: Ending) -> None:
        self._put_saves(self._saves.take())
        self._put_code(LONGEST_WAIT_SECONDS)
        self._progress()
        self._reading()
        self._put(record_lines.end(self._gauges.figures, ending))
        self._flush()
        self._file.close()

    def _started(self) -> float:
        return self._clock.nanoseconds(self._run_start) / 1e9

    def _span(self, interval: AnyInterval, kind: str) -> None:
        if (budget := self._budgets[kind]).has_room(interval.end):
            self._put(record_lines.span(interval, self._run_start), budget)

    def _checkpoint(self, checkpoint: Checkpoint) -> None:
        budget = self._budgets["checkpoint"]
        wanted = budget.has_room(checkpoint.end)
        if self._saves.add(checkpoint, wanted) if checkpoint.operation == "save" else wanted:
            self._put(record_lines.span(checkpoint, self._run_start), budget)

    def _put_saves(self, saves: list[Checkpoint]) -> None:
        for save in saves:
            self._put(record_lines.span(save, self._run_start))

    def _time(self, interval: AnyInterval, metric: catalog.Metric, operation: str | None) -> None:
        if interval.error is None:
            self._count(metric, operation, [interval.end - interval.start])

    def _count(self, metric: catalog.Metric, operation: str | None, seconds: list[float]) -> None:
        if (key := (metric.name, operation)) not in self._buckets:
            self._buckets[key] = Buckets(metric)
        self._buckets[key].add(sorted(seconds))

    def _count_steps(self) -> None:
        if self._durations:
            self._step_times.add(self._durations)
            self._count(catalog.STEP_DURATION, None, self._durations)
            self._durations.clear()

    def _progress(self) -> None:
        figures = self._gauges.figures
        self._progress_due = figures.elapsed + min(
            figures.elapsed / _PROGRESS_LINES, lines.report_interval(figures.elapsed)
        )
        self._put_curves()
        progress = record_lines.progress(figures, self._step_seconds)
        self._put(progress)
        while self._repeats:
            name, steps = self._repeats.popitem()
            for start in range(0, len(steps), _MAX_REPEATS_IN_LINE):
                self._put(lines.Repeats(progress.time, name, steps[start : start + _MAX_REPEATS_IN_LINE]))

    def _put_curves(self) -> None:
        curves, self._curves = self._curves, {}
        fits = sum(map(len, curves.values())) <= _MAX_POINTS_IN_LINE
        for part in [curves] * bool(curves) if fits else [{name: points} for name, points in curves.items()]:
            self._put(record_lines.curve_points(part, self._gauges.figures.start_step, self._run_start))

    def _put_code(self, seconds: float) -> None:
        if "code" not in self._essentials and (code := self._gauges.code) and code.is_known(seconds):
            self._essentials["code"] = code.line()
            self._put(self._essentials["code"])

    def _reading(self) -> None:
        elapsed = self._gauges.figures.elapsed
        self._reading_due = elapsed + min(max(2.0, min(elapsed / 2, 15.0), elapsed / 20), 300.0)
        budget = self._budgets["reading"]
        self._count_steps()
        self._essentials["reading"] = record_lines.reading(
            self._gauges, self._started(), self._run_start, self._step_times, self._buckets
        )
        self._put(self._essentials["reading"], budget)
        if len(values := self._gauges.figures.configuration()) != self._hyperparameters:
            self._hyperparameters = len(values)
            prints = {} if self._gauges.identity.rank else fingerprints(values)
            self._essentials["hyperparameters"] = lines.Hyperparameters({**values}, prints)
            self._put(self._essentials["hyperparameters"], budget)

    def _put(self, line: lines.Header | lines.Line, budget: RateLimit | None = None) -> None:
        encoded = _encoded(line)
        self._unwritten += encoded
        if budget is not None:
            budget.spend(len(encoded))

    def _flush(self) -> None:
        if self._unwritten:
            self._file.append(bytes(self._unwritten))
            self._unwritten.clear()


def _encoded(line: lines.Header | lines.Line) -> bytes:
    """Empty for a line that is longer than readers accept."""
    encoded = _encoder.encode(line) + b"\n"
    return encoded if len(encoded) <= lines.MAX_LINE_BYTES else b""


def _plain(value: object) -> object:
    """The script's values may be subclasses, such as NumPy's, which msgspec does not encode."""
    return float(value) if isinstance(value, float) else int(value) if isinstance(value, int) else str(value)


_encoder = msgspec.json.Encoder(enc_hook=_plain)
