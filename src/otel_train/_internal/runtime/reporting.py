"""A run's sinks, and the updates that they get. Imported only at a sign of training."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from opentelemetry.trace import Span

from otel_train._internal.core.facts import GpuFault
from otel_train._internal.core.figures.snapshot import FigureReader, Figures
from otel_train._internal.core.intervals import Interval
from otel_train._internal.core.pending import is_ready
from otel_train._internal.core.run import Run
from otel_train._internal.hardware.peaks import peak_flops
from otel_train._internal.host.code import RunningCode
from otel_train._internal.host.endings import Ending
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.host.job.time_limit import time_limit
from otel_train._internal.runtime.exports import Exports
from otel_train._internal.runtime.learning import LearningReports
from otel_train._internal.runtime.options import Providers
from otel_train._internal.runtime.queues import Outbox
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import report_interval
from otel_train._internal.schema.settings import records_folder
from otel_train._internal.schema.thresholds import STALL_RECURRING_FACTOR
from otel_train._internal.sinks.conditions import Condition, standstill_of
from otel_train._internal.sinks.console import Console
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.otel.context import MovingSpan
from otel_train._internal.sinks.otel.instances import name_instance
from otel_train._internal.sinks.otel.run import OtelSink
from otel_train._internal.sinks.otel.spans import WallClock
from otel_train._internal.sinks.points import common_attributes
from otel_train._internal.sinks.record.file import RecordFile
from otel_train._internal.sinks.record.recorder import Recorder
from otel_train._internal.sinks.resuming import ResumePoint
from otel_train._internal.sinks.sink import Event, GoodCheckpoints, RunEnd, Sink, Update, peer_wait_event, speed_event
from otel_train._internal.sinks.thinning import QUIET_CURVE_DETAIL, is_quiet
from otel_train._internal.util.diagnostics import fault

_REPEAT_SECONDS = 1.0, 4.0, 8.0, 13.0, 18.0, 25.0
_MANY_INTERVALS, _MANY_DURATIONS = 128, 8192
# For the script's own spans, the span around them; and for an export, the figures of this moment.
LookUps: TypeAlias = tuple[Callable[[], Span | None], Callable[[], Figures | None]]


class Reporting:
    """The `post` methods run under the core's lock, so they only fill the outbox."""

    def __init__(self, run: Run, identity: Identity, outbox: Outbox, now: float) -> None:
        self._run, self._settings, self._outbox = run, run.tally.settings, outbox
        self.rank, self.world_size = identity.rank, identity.world_size
        self.folder: Path | None = None  # the run's own
        self.record: RecordFile | None = None
        self._reader = FigureReader(run, peak_flops, self.rank)
        self.learning = LearningReports(run, identity)
        self._flushed_as = False, False, False  # with a step, stalled, waiting for peers
        self._standstill: Condition | None = None
        self._repeats_due: list[float] = []
        self._provisional = self._exports_opened = self._was_still = False
        self._announced_wait: float | None = None  # when it began
        self._longest_wait = 0.0
        self._intervals_posted = 0  # while it is provisional
        self.due = now  # when the next report is, if nothing happens
        self._clock = WallClock()
        self.gauges = Gauges(identity, self.read(now))
        self.sinks: list[Sink] = [self.gauges, GoodCheckpoints()]
        self.otel: OtelSink | None = None
        self._moving_span: MovingSpan | None = None

    def open_sinks(self, exports: Exports, given: Providers, look_ups: LookUps, now: float) -> None:
        look_up, self.gauges.look_up = look_ups
        self.gauges.on_gpu_fault = self._note_gpu_fault
        began = self._run.work_began or now
        if is_quiet(self.rank, self.world_size):
            self._run.tally.curves.detail = QUIET_CURVE_DETAIL
        if self._settings.capture_config and self.rank == 0:
            self.gauges.code = RunningCode.of_this_process()
        self._open(exports, given, look_up, began)
        self.post_event(Event(catalog.START_EVENT, began, self._run.steps.number))

    def open_provisional_sinks(self, exports: Exports, given: Providers | None, now: float) -> None:
        """For a slow start. They have no spans, and with no `given` nothing is exported."""
        self._provisional = True
        self._open(exports, given, None, now)

    def export_slow_start(self, exports: Exports, given: Providers, now: float) -> None:
        """For one that was opened with no `given`."""
        if not self._exports_opened:
            self._export(exports, given, None, now)
            self._standstill = None

    def withdraw(self, now: float, successor: Identity | None) -> None:
        """Series that no successor takes over must end, or an alert would take them for a lost run's."""
        goes_on = successor is not None and common_attributes(successor) == common_attributes(self.gauges.identity)
        last = None if goes_on else dataclasses.replace(self.gauges.figures, state="completed")
        self._post(Update(now, figures=last, withdrawn=True))

    def _open(
        self, exports: Exports, given: Providers | None, look_up: Callable[[], Span | None] | None, began: float
    ) -> None:
        try:
            self.record = self._open_record(exports)
            exports.supervise(self._settings, self.folder, self.rank)
        except Exception as error:
            fault(Recorder.name, error)
        if given is not None:
            self._export(exports, given, look_up, began)
        # Last, since stderr may be blocked.
        self.sinks.append(Console(self.gauges.identity, self._settings, self.record))

    def _export(
        self, exports: Exports, given: Providers, look_up: Callable[[], Span | None] | None, began: float
    ) -> None:
        run, self._exports_opened = self._run, True
        try:
            chosen = exports.adopt(given)
            name_instance(chosen, self.gauges.identity)
            if any(chosen) or self._settings.prometheus_port is not None:
                chosen = chosen if look_up else chosen._replace(tracer=None)
                meters = exports.meters(chosen.meter, self._settings, self.gauges.identity.local_rank or 0)
                self.otel = OtelSink(
                    chosen, exports.delivery, meters, self._settings, self.gauges, self._clock, run.start, began
                )
                if meters and not self._provisional:
                    self.sinks.append(ResumePoint(self.gauges))
                self.sinks.append(self.otel)
                self._moving_span = MovingSpan(look_up, self.otel.outer_span) if look_up and chosen.tracer else None
        except Exception as error:
            fault(OtelSink.name, error)

    def _note_gpu_fault(self, fault: GpuFault) -> None:
        """With no lock. The next tick reports it, since the rank may be about to die."""
        self._run.gpu_faults.append(fault)
        self.due = 0.0

    def read(self, now: float) -> Figures:
        return self._reader.read(now, time_limit.seconds_left(may_ask=self.rank == 0))

    def _is_standstill_due(self, figures: Figures, now: float) -> bool:
        """A standstill is exported at once, and then a few times more: a rank that is frozen shows by its silence."""
        if (found := standstill_of(figures, self.world_size)) != self._standstill:
            self._standstill, self._repeats_due = found, [now + each for each in _REPEAT_SECONDS if found]
            return True
        if is_due := bool(self._repeats_due) and now >= self._repeats_due[0]:
            del self._repeats_due[0]
        return is_due

    def post_event(self, event: Event) -> None:
        self._post(Update(event.at, events=[event]))

    def post_intervals(self, if_many: bool = False) -> None:
        tally = self._run.tally
        if self._provisional:  # they are kept for the run that takes its place
            if new := tally.finished[self._intervals_posted :]:
                self._intervals_posted += len(new)
                self._post(Update(self._run.watchdog.last_progress, intervals=new))
            return
        are_many = len(tally.finished) > _MANY_INTERVALS or len(tally.steady) > _MANY_DURATIONS
        if are_many if if_many else tally.finished or tally.steady:
            self._post(Update(self._run.watchdog.last_progress, intervals=tally.finished, durations=tally.steady))
            tally.finished, tally.steady = [], []

    def post_if_due(self, now: float) -> None:
        """Trouble is reported at once. A run that is moving is reported every few seconds."""
        run, watchdog = self._run, self._run.watchdog
        outwardly = run.steps.count > 0, watchdog.stall is not None, self._announce_long_wait(now)
        urgent = outwardly != self._flushed_as or bool(run.anomalies.unsent or run.learning.ledger.unsent)
        is_due, is_still = now >= self.due, bool(watchdog.standstill or watchdog.long_pause)
        if urgent or is_still or self._was_still or run.replicas or is_due:
            self.post_intervals()
            figures = self.read(now)
            urgent = self._is_standstill_due(figures, now) or urgent
            self._flushed_as, self._was_still = outwardly, is_still
            self.due = now + report_interval(figures.elapsed) if is_due else self.due
            self._clock.resync()
            self._post_snapshot(Update(now, figures=figures, urgent=urgent, is_due=is_due))

    def post_end(self, now: float, ending: Ending, process_exits: bool) -> None:
        self.leave_context()
        self.post_intervals()
        was_stopped = self._run.state == "interrupted" or (self._run.state == "failed" and ending.by_peer)
        ending = ending._replace(timed_out=was_stopped and time_limit.is_reached())
        self._post_snapshot(Update(now, figures=self.read(now), urgent=True, end=RunEnd(ending, process_exits)))

    def post_end_alone(self, now: float, ending: Ending, process_exits: bool) -> None:
        """After an error in the core. With no final state, an alert would take the run for a lost one."""
        self.leave_context()
        last = dataclasses.replace(self.gauges.figures, state=ending.state, error=ending.error)
        # Its steps were counted only until the error, so they make no summary and can't be held against its plan.
        last = dataclasses.replace(last, elapsed=now - self._run.start, planned_steps=None, remaining_time=None)
        self.sinks[:] = [each for each in self.sinks if not isinstance(each, Console)]
        self._post(Update(now, figures=last, urgent=True, end=RunEnd(ending, process_exits)))

    def make_current(self) -> bool:
        return self._moving_span is None or self._moving_span.make_current()

    def leave_context(self) -> None:
        if self._moving_span is not None:
            self._moving_span.look_up = None

    def enclosing_span(self, interval: Interval | None) -> Span | None:
        """Call it with the outbox's guard held."""
        if self.otel is None or self.otel not in self.sinks:
            return None
        try:
            return self.otel.enclosing_span(interval)
        except Exception as error:
            self.sinks.remove(self.otel)
            fault(OtelSink.name, error)
            return None

    def _open_record(self, exports: Exports) -> RecordFile | None:
        if (folder := records_folder(self._settings)) is None:
            return None
        self.gauges.watch_hardware()
        file = exports.open_record(folder, self.gauges.identity.run_id, self.rank, self._provisional)
        self.folder = file.folder
        self.gauges.show_record_folder(file.folder)
        recorder = Recorder(file, self.gauges, self._run.start, self._clock)
        file.new_beginning, file.unwritten_saves = recorder.new_beginning, recorder.unwritten_saves
        file.takes_orders = self._settings.end_hung_after is not None
        self.sinks.append(recorder)
        return file

    def _post_snapshot(self, update: Update) -> None:
        """Adds what else is new to an update that has figures."""
        run, found, windows = self._run, self._run.anomalies, self._run.phase_times.windows
        if self._provisional:  # the run's own record is to have them too
            self._post(update._replace(anomalies=found.unsent, announced=found.unsent))
            found.unsent = []
            return
        replicas = []
        while run.replicas and all(map(is_ready, run.replicas[0].sums)):
            replicas.append(run.replicas.popleft())
        # Only the first step tells where a resumed run's numbers start.
        curves = run.tally.curves.take(at_end=update.end is not None) if run.steps.count or update.end else {}
        update = update._replace(anomalies=found.unrecorded, announced=found.unsent, windows=windows.finished)
        causes, run.speed.unsent = run.speed.unsent, []
        events = [speed_event(each, run.steps.start_step or 0, update.at, self.rank) for each in causes]
        update = update._replace(replicas=replicas, curves=curves, events=events, speed=run.speed.take_news())
        self._post(self.learning.added_to(update))
        found.unrecorded, found.unsent, windows.finished = [], [], []

    def _announce_long_wait(self, now: float) -> bool:
        """Says whether there is one. A wait that comes again and again, as for rank 0's saves, is announced once."""
        still, since = self._run.watchdog.standstill, self._run.peer_waits.since
        if still is None or since is None or now - since <= still.threshold:
            return False
        if since == self._announced_wait:
            self._longest_wait = now - since
        elif now - since > STALL_RECURRING_FACTOR * self._longest_wait:
            self._announced_wait = since
            self.post_event(peer_wait_event(still, now - since, now, self.rank))
        return True

    def _post(self, update: Update) -> None:
        self._outbox.waiting.append((self.sinks, update))
