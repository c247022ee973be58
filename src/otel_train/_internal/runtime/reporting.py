"""Everything a run needs once it has reached its first step. Imported only then."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from opentelemetry.trace import Span

from otel_train._internal.compat import sdk_guards
from otel_train._internal.core.anomalies import Anomaly, NonFinite, Stall
from otel_train._internal.core.figures import FigureReader, Figures
from otel_train._internal.core.rates import WARM_UP_STEPS, WINDOW_STEPS
from otel_train._internal.core.run import Run
from otel_train._internal.hardware.peaks import peak_flops
from otel_train._internal.host.identity import identify
from otel_train._internal.host.time_limit import seconds_to_limit
from otel_train._internal.runtime.options import Providers, RunOptions
from otel_train._internal.schema import catalog, settings
from otel_train._internal.sinks import anomalies, metrics, providers, record_file
from otel_train._internal.sinks.context import MovingSpan
from otel_train._internal.sinks.delivery import Delivery
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.otel import OtelSink
from otel_train._internal.sinks.points import Attributes
from otel_train._internal.sinks.recorder import Recorder
from otel_train._internal.sinks.spans import WallClock
from otel_train._internal.sinks.summary import summary
from otel_train._internal.util import diagnostics
from otel_train._internal.util.wording import duration

_T = TypeVar("_T")
_ENDPOINTS = "otel_train._internal.sinks.prometheus"  # imported only where a port is set
_FIRST_WRITE_SECONDS = 0.2
_YOUNG_SECONDS = 10.0
_UNMATCHED_SECONDS = 1800.0  # a value of an evaluation is not logged at once
_FIGURES_SECONDS = 0.75  # so every other tick: on cold caches a reading costs as much as a dozen steps' hooks
_delivery = Delivery()


class Reporting:
    def __init__(
        self, run: Run, options: RunOptions, ordinal: int, now: float, look_up: Callable[[], Span | None]
    ) -> None:
        self._settings = run.tally.settings
        name = run.fits.trainer.run_name if run.fits.trainer else None
        self._identity = identify(self._settings, ordinal, options.rank, options.world_size, name)
        if options.start_step is not None:
            run.steps.start_step, run.steps.start_source = options.start_step, None
        run.trained.declared_parameters = options.parameters or run.trained.declared_parameters
        # First, since only so many are sent.
        run.trained.hyperparameters = options.hyperparameters | run.trained.hyperparameters | options.hyperparameters

        self.rank = self._identity.rank
        # A little is kept back for the summary, and for the interpreter to leave the flushing threads behind.
        self.wait_left = self._settings.exit_timeout * 0.9
        self._run = run
        left = seconds_to_limit(os.environ)
        self._reader = FigureReader(run, peak_flops, None if left is None else now + left)
        self._flushed_as = False, False  # with a step, stalled
        self._figures_due = now
        self._gauges = Gauges(self._identity, self._reader.read(now))
        self._clock = WallClock()
        self.folder: Path | None = None  # the run's own
        self._file: record_file.RecordFile | None = None
        self._recorder: Recorder | None = None
        self._sink: OtelSink | None = None
        self._moving_span: MovingSpan | None = None
        try:
            self._open_sink(options, now, look_up)
        except Exception as error:
            diagnostics.fault("export", error)
        try:
            self._open_record()
        except Exception as error:
            diagnostics.fault("the run's record", error)
        self.send_event(catalog.START_EVENT, run.work_began or now, run.steps.number, "", {})

    def _open_record(self) -> None:
        if (folder := settings.records_folder(self._settings)) is not None:
            self._gauges.watch_hardware()
            self._file = record_file.RecordFile(folder, self._identity.run_id, self.rank)
            self.folder = self._file.folder
            self._recorder = Recorder(self._file.append, self._gauges, self._run, self._clock)
            self._file.new_beginning = self._recorder.new_beginning
            self._file.unwritten_saves = self._recorder.unwritten_saves

    def _open_sink(self, options: RunOptions, now: float, look_up: Callable[[], Span | None]) -> None:
        chosen = adopted_providers(options.providers)
        if not any(chosen) and self._settings.prometheus_port is None:
            return
        run = self._run
        sink = self._sink = OtelSink(chosen, _delivery, self._gauges, run, self._clock, run.work_began or now)
        if chosen.tracer:
            self._moving_span = MovingSpan(look_up, sink.outer_span)

    def make_current(self) -> bool:
        return self._moving_span is None or self._moving_span.make_current()

    def enclosing_span(self, now: float) -> Span | None:
        return self._export(lambda sink: sink.enclosing_span(self._run.innermost(now)))

    def send_event(self, name: str, moment: float, step: int, text: str, attributes: Attributes) -> None:
        self._export(lambda sink: sink.event(name, moment, {**attributes, catalog.STEP_NUMBER: step}, body=text))
        self._record(lambda recorder: recorder.event(name, moment, step, "INFO", text, attributes))

    def send_records(self) -> None:
        records, self._run.tally.finished = self._run.tally.finished, []
        if records:
            self._export(lambda sink: sink.add(records))
            self._record(lambda recorder: recorder.add(records))

    def send_figures(self, now: float) -> None:
        run = self._run
        outwardly = run.steps.count > 0, run.watchdog.stall is not None
        if now < self._figures_due and outwardly == self._flushed_as and not run.anomalies.unsent:
            return
        figures = self._reader.read(now)
        self._figures_due = now + _FIGURES_SECONDS * (figures.elapsed > _YOUNG_SECONDS)
        self._gauges.show(figures)
        self._clock.resync()
        if self.rank == 0:
            _warn_of_time_limit(figures)
            if figures.elapsed > _UNMATCHED_SECONDS:
                self._warn_of_unmatched_names()
        found = self._send_anomalies()
        self._record(lambda recorder: recorder.show(now))
        if found or outwardly != self._flushed_as:
            self._flushed_as = outwardly
            _delivery.flush()
        self._announce(found)

    def close(self, now: float, exit_code: int | None, for_good: bool) -> None:
        self.detach()
        figures = self._reader.read(now)
        self.send_records()
        found = self._send_anomalies()
        self._gauges.close(figures)
        self._record(lambda recorder: recorder.close(exit_code))
        if self._file is not None:
            self._file.close()
        self._export(lambda sink: sink.close(self._run, now, exit_code))
        _delivery.flush(closing=for_good)  # first, since stderr may be blocked
        self._announce(found)
        if self.rank == 0:
            self._warn_of_unmatched_names()
        if self._settings.summary and self.rank == 0:
            diagnostics.say(summary(self._identity.name, figures, self._report_command()))

    def in_words(self, anomaly: Anomaly) -> str:
        return anomalies.in_words(anomaly, self.rank)

    def detach(self) -> None:
        if self._moving_span is not None:
            self._moving_span.look_up = None

    def _warn_of_unmatched_names(self) -> None:
        watched = self._run.numerics.watched
        if unmatched := ", ".join(map(repr, watched.unmatched())):
            diagnostics.warn_once(
                f"{settings.variable('watch')} names {unmatched}, which no value has matched so far; "
                f"those seen are: {', '.join(watched.seen) or 'none'}",
                key=f"watch {unmatched}",
            )

    def _report_command(self) -> str | None:
        patience = min(_FIRST_WRITE_SECONDS, self.wait_left / 4)
        if self._file is None or self._recorder is None or self._file.has_failed(patience):
            return None
        name = record_file.folder_name(self._identity.run_id)
        usual = self._settings.dir == settings.Settings.dir
        run = name if usual else shlex.quote(os.path.join(self._settings.dir, name))
        return f"otel-train report {diagnostics.printable(run, 1024)}"

    def _send_anomalies(self) -> list[Anomaly]:
        every, self._run.anomalies.unrecorded = self._run.anomalies.unrecorded, []
        if every:
            self._record(lambda recorder: recorder.report(every))
        found, self._run.anomalies.unsent = self._run.anomalies.unsent, []
        if found:
            self._export(lambda sink: sink.report(found))
        return found

    def _announce(self, found: list[Anomaly]) -> None:
        for anomaly in found:
            if isinstance(anomaly, Stall):
                diagnostics.say("\n".join(filter(None, [self.in_words(anomaly), anomaly.stack])))
            elif isinstance(anomaly, NonFinite) and self._settings.on_nonfinite != "raise":
                diagnostics.warn_once(self.in_words(anomaly), key=f"{self._identity.run_id} {anomaly.name}")

    def _record(self, action: Callable[[Recorder], None]) -> None:
        try:
            if self._recorder:
                action(self._recorder)
        except Exception as error:
            self._recorder = None
            diagnostics.fault("the run's record", error)

    def _export(self, action: Callable[[OtelSink], _T]) -> _T | None:
        try:
            return action(self._sink) if self._sink else None
        except Exception as error:
            self._sink = None
            diagnostics.fault("export", error)
            return None


def adopted_providers(given: Providers) -> providers.Providers:
    chosen = providers.choose(providers.Providers(*given))
    if any(chosen):
        sdk_guards.isolate_random()
        sdk_guards.condense_complaints()
        _delivery.adopt(chosen)
    return chosen


def _warn_of_time_limit(figures: Figures) -> None:
    needed, left = figures.remaining_time, figures.time_to_limit
    if needed is not None and left is not None and needed > left and figures.steps >= WARM_UP_STEPS + WINDOW_STEPS:
        diagnostics.warn_once(
            f"step {figures.planned_steps:,} is about {duration(needed)} away, "
            f"but the Slurm job ends in {duration(left)}",
            key="time limit",
        )


def wait_for_flush(seconds: float) -> None:
    """While export is failing, the script is not kept waiting for it."""
    deadline = time.monotonic() + seconds
    _delivery.wait(seconds, give_up=sdk_guards.export_is_failing)
    record_file.wait_for_closed(deadline - time.monotonic())


def shut_down(seconds: float) -> None:
    began = time.monotonic()
    _delivery.flush(closing=True)
    if not _delivery.wait(seconds, give_up=sdk_guards.there_is_no_collector):
        timeout = settings.variable("exit_timeout")
        diagnostics.warn_once(f"the collector did not take the last telemetry within {timeout}", key="export")
    if (served := sys.modules.get(_ENDPOINTS)) is not None:
        served.wait_for_last_scrape(began, began + seconds)
    record_file.wait_for_closed(began + seconds - time.monotonic())


def forget_after_fork() -> None:
    global _delivery
    _delivery = Delivery()
    metrics.forget_after_fork()
    record_file.forget_after_fork()
    if (served := sys.modules.get(_ENDPOINTS)) is not None:
        served.forget_after_fork()
