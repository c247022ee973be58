"""One run's spans, metrics and events."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from otel_train._internal.core.anomalies import Anomaly
from otel_train._internal.core.facts import Attribute
from otel_train._internal.core.intervals import AnyInterval, Checkpoint, Epoch, Interval, Step
from otel_train._internal.core.run import Run
from otel_train._internal.host.identity import Identity
from otel_train._internal.schema import catalog
from otel_train._internal.schema.settings import Settings
from otel_train._internal.sinks import context
from otel_train._internal.sinks.anomalies import EVENT_NAMES, event_of, in_words
from otel_train._internal.sinks.delivery import Delivery
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.metrics import Instruments, instruments_for
from otel_train._internal.sinks.points import Attributes, common_attributes, hyperparameters_of, info_attributes, known
from otel_train._internal.sinks.providers import Providers, logs
from otel_train._internal.sinks.spans import RunTrace, WallClock
from otel_train._internal.sinks.thinning import is_quiet
from otel_train._internal.version import __version__

if TYPE_CHECKING:
    from otel_train._internal.sinks.prometheus import Endpoint

ALL_DURATIONS_UP_TO_STEP = 1000
DURATIONS_PER_SECOND = 5.0


class OtelSink:
    def __init__(
        self, providers: Providers, delivery: Delivery, gauges: Gauges, run: Run, clock: WallClock, began: float
    ) -> None:
        self._send_event = functools.partial(delivery.send, providers.logger)
        self._identity, self._gauges, self._clock = gauges.identity, gauges, clock
        self._common = common_attributes(gauges.identity)
        self._chance = random.Random().random
        self._steps = 0
        self._meters = _meters(providers, run.tally.settings, gauges.identity)
        for meter in self._meters:
            gauges.watch_hardware()
            meter.add(gauges.points, self._common)
        self._logger = providers.logger.get_logger("otel_train", __version__) if providers.logger else None
        self.outer_span = context.outer_span(self._clock.nanoseconds(began))
        self._trace = None
        if providers.tracer:
            parent = context.parent_span(self.outer_span)
            step_spans = run.tally.settings.step_spans
            quiet = step_spans != "all" and is_quiet(self._identity.rank, self._identity.world_size)
            send = functools.partial(delivery.send, providers.tracer)
            self._trace = RunTrace(providers.tracer, self._common, clock, run.start, parent, step_spans, quiet, send)

    def add(self, records: Iterable[AnyInterval]) -> None:
        run_trace, common, figures = self._trace, self._common, self._gauges.figures
        share = DURATIONS_PER_SECOND / (figures.recent.steps or figures.overall.steps or 1e4)
        for record in records:
            if run_trace:
                run_trace.add(record)
            if not self._meters or record.error:
                continue
            if isinstance(record, Step):
                self._steps += 1
                if self._steps <= ALL_DURATIONS_UP_TO_STEP or record.stalled or self._chance() < share:
                    self._record(catalog.STEP_DURATION, record.duration / record.count, common)
            elif isinstance(record, Epoch):
                self._record(catalog.EPOCH_DURATION, record.end - record.start, common)
            elif isinstance(record, Checkpoint):
                attributes = {**common, catalog.OPERATION: record.operation}
                self._record(catalog.CHECKPOINT_DURATION, record.end - record.start, attributes)

    def report(self, anomalies: Iterable[Anomaly]) -> None:
        for anomaly in anomalies:
            name, (severity, attributes) = EVENT_NAMES[type(anomaly)], event_of(anomaly)
            attributes[catalog.STEP_NUMBER] = anomaly.step_number
            self.event(name, anomaly.at, attributes, severity, in_words(anomaly, self._identity.rank))

    def enclosing_span(self, interval: Interval | None) -> Span | None:
        return self._trace.enclosing(interval) if self._trace else None

    def close(self, run: Run, end: float, exit_code: int | None) -> None:
        figures = self._gauges.figures
        for meter in self._meters:
            meter.retire(self._gauges.points)
        ending = known(
            {
                catalog.RUN_STATE: run.state,
                catalog.STEP_NUMBER: run.steps.number,
                catalog.STOP_REASON: figures.stop_reason,
                catalog.ERROR_TYPE: run.error,
                catalog.EXIT_CODE: exit_code,
            }
        )
        self.event(catalog.END_EVENT, end, ending, "ERROR" if run.state == "failed" else "INFO")
        if self._trace:
            hyperparameters = hyperparameters_of(run).items()
            totals: dict[str, Attribute | None] = {
                catalog.STEPS.name: figures.steps,
                catalog.SAMPLES.name: figures.samples,
                catalog.TOKENS.name: figures.tokens,
                catalog.FLOPS.name: figures.flops,
                catalog.COST.name: figures.cost(figures.device_time),
                catalog.NONFINITE_STEPS.name: figures.health.nonfinite_steps,
            }
            attributes = {
                **{catalog.filled(catalog.HYPERPARAMETER, name): value for name, value in hyperparameters},
                **info_attributes(self._identity, figures),
                **known(totals),
                **ending,
            }
            self._trace.close(end, attributes, run.error if run.state == "failed" else None)

    def _record(self, metric: catalog.Metric, value: float, attributes: Attributes) -> None:
        for meter in self._meters:
            meter.record(metric, value, attributes)

    def event(self, name: str, moment: float, attributes: Attributes, severity: str = "INFO", body: str = "") -> None:
        if self._logger:
            if (at_once := self._gauges.figures.steps_at_once) > 1:
                attributes = {**attributes, catalog.STEP_COUNT: at_once}
            span = self._trace.run_span if self._trace else trace.INVALID_SPAN
            emit = functools.partial(
                self._logger.emit,
                event_name=name,
                body=body or name,
                timestamp=self._clock.nanoseconds(moment),
                context=trace.set_span_in_context(span, Context()),
                severity_number=logs.SeverityNumber[severity],
                severity_text=severity,
                attributes={**self._common, **attributes},
            )
            self._send_event(emit)


def _meters(providers: Providers, settings: Settings, identity: Identity) -> list[Instruments | Endpoint]:
    meters: list[Instruments | Endpoint] = [instruments_for(providers.meter)] if providers.meter else []
    if settings.prometheus_port is not None:
        from otel_train._internal.sinks.prometheus import endpoint_at

        endpoint = endpoint_at(settings.prometheus_host, settings.prometheus_port + (identity.local_rank or 0))
        meters += [endpoint] if endpoint else []
    return meters
