"""One run's spans, metrics and events."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from otel_train._internal.compat.sdk import parts_of
from otel_train._internal.core.facts import Attribute
from otel_train._internal.core.intervals import AnyInterval, Checkpoint, Epoch, Interval, Step
from otel_train._internal.schema import catalog
from otel_train._internal.schema.settings import Settings
from otel_train._internal.schema.thresholds import FIRST_STEPS
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.otel import context
from otel_train._internal.sinks.otel.delivery import Delivery
from otel_train._internal.sinks.otel.providers import Providers, logs
from otel_train._internal.sinks.otel.spans import RunTrace, WallClock
from otel_train._internal.sinks.points import Attributes, common_attributes, info_attributes, known, setup_attributes
from otel_train._internal.sinks.sink import Event, Update, event_of
from otel_train._internal.sinks.thinning import is_quiet
from otel_train._internal.version import __version__

if TYPE_CHECKING:
    from otel_train._internal.sinks.otel.metrics import Instruments
    from otel_train._internal.sinks.otel.prometheus import Endpoint

DURATIONS_PER_SECOND = 2.0


class OtelSink:
    name = "export"

    def __init__(
        self,
        providers: Providers,
        delivery: Delivery,
        meters: Sequence[Instruments | Endpoint],
        settings: Settings,
        gauges: Gauges,
        clock: WallClock,
        run_start: float,
        work_began: float,
    ) -> None:
        self._delivery, self.meters = delivery, meters
        self._send_event = functools.partial(delivery.send, providers.logger)
        self._identity, self._gauges, self._clock = gauges.identity, gauges, clock
        self.common = common_attributes(gauges.identity)
        self._chance = random.Random().random
        self._steps = 0
        gauges.export_interval = _export_interval(providers.meter)
        for meter in self.meters:
            gauges.watch_hardware()
            meter.add(gauges.points, self.common)
        self._logger = providers.logger.get_logger("otel_train", __version__) if providers.logger else None
        self.outer_span = context.outer_span(self._clock.nanoseconds(work_began))
        self._trace = None
        if providers.tracer:
            parent, step_spans = context.parent_span(self.outer_span), settings.step_spans
            quiet = step_spans != "all" and is_quiet(self._identity.rank, self._identity.world_size)
            send = functools.partial(delivery.send, providers.tracer)
            self._trace = RunTrace(providers.tracer, self.common, clock, run_start, parent, step_spans, quiet, send)

    def write(self, update: Update) -> None:
        for event in update.events:
            self._emit(event)
        if update.intervals or update.durations:
            self._add(update.intervals, update.durations)
        for anomaly in update.announced:
            self._emit(event_of(anomaly, self._identity.rank))
        if update.withdrawn:
            for meter in self.meters:
                meter.retire(self._gauges.points)
            self._delivery.flush()
        elif update.end is not None:
            self._close(update.at, update.end.ending.exit_code)
            self._delivery.flush(closing=update.end.process_exits)
        elif update.urgent:
            self._delivery.flush()

    def enclosing_span(self, interval: Interval | None) -> Span | None:
        return self._trace.enclosing(interval) if self._trace else None

    def _add(self, intervals: Iterable[AnyInterval], steady: Sequence[float]) -> None:
        run_trace, common, figures = self._trace, self.common, self._gauges.figures
        rate = figures.recent.steps or figures.overall.steps or 1e4
        share = DURATIONS_PER_SECOND / max(rate, len(steady) / (sum(steady) or 1.0))  # the rate lags after a slow start
        chance = self._chance
        for duration in [each for each in steady if chance() < share]:
            self._observe(catalog.STEP_DURATION, duration, common)
        for interval in intervals:
            if run_trace:
                run_trace.add(interval)
            if not self.meters or interval.error:
                continue
            if isinstance(interval, Step):
                self._steps += 1
                if self._steps <= FIRST_STEPS or interval.stalled or chance() < share:
                    self._observe(catalog.STEP_DURATION, interval.duration / interval.count, common)
            elif isinstance(interval, Epoch):
                self._observe(catalog.EPOCH_DURATION, interval.end - interval.start, common)
            elif isinstance(interval, Checkpoint):
                attributes = {**common, catalog.OPERATION: interval.operation}
                self._observe(catalog.CHECKPOINT_DURATION, interval.end - interval.start, attributes)

    def _close(self, end: float, exit_code: int | None) -> None:
        figures = self._gauges.figures
        failed = figures.state == "failed"
        for meter in self.meters:
            meter.retire(self._gauges.points)
        ending = known(
            {
                catalog.RUN_STATE: figures.state,
                catalog.STEP_NUMBER: figures.step_number,
                catalog.STOP_REASON: figures.stop_reason,
                catalog.ERROR_TYPE: figures.error,
                catalog.EXIT_CODE: exit_code,
            }
        )
        self._emit(Event(catalog.END_EVENT, end, figures.step_number, "ERROR" if failed else "INFO", "", ending))
        if self._trace:
            code = self._gauges.code
            totals: dict[str, Attribute | None] = {
                catalog.STEPS.name: figures.steps,
                catalog.SAMPLES.name: figures.samples,
                catalog.TOKENS.name: figures.tokens,
                catalog.FLOPS.name: figures.flops,
                catalog.COST.name: figures.cost(figures.device_time),
                catalog.NONFINITE_STEPS.name: figures.health.nonfinite_steps,
            }
            attributes = {
                **setup_attributes(figures.configuration(), code.line() if code else None),
                **info_attributes(self._identity, figures),
                **known(totals),
                **ending,
            }
            self._trace.close(end, attributes, figures.error if failed else None)

    def _observe(self, histogram: catalog.Metric, value: float, attributes: Attributes) -> None:
        for meter in self.meters:
            meter.record(histogram, value, attributes)

    def _emit(self, event: Event) -> None:
        if self._logger:
            attributes = {**self.common, **event.attributes, catalog.STEP_NUMBER: event.step_number}
            if (at_once := self._gauges.figures.steps_at_once) > 1:
                attributes[catalog.STEP_COUNT] = at_once
            span = self._trace.run_span if self._trace else trace.INVALID_SPAN
            emit = functools.partial(
                self._logger.emit,
                event_name=event.name,
                body=event.text or event.name,
                timestamp=self._clock.nanoseconds(event.at),
                context=trace.set_span_in_context(span, Context()),
                severity_number=logs.SeverityNumber[event.severity],
                severity_text=event.severity,
                attributes=attributes,
            )
            self._send_event(emit)


def _export_interval(provider: object) -> int | None:
    """The rules take a rank for lost by this. The SDK has no public way to ask."""
    intervals = [vars(part).get("_export_interval_millis", math.inf) for part in parts_of(provider)]
    is_only_scraped = not any(hasattr(part, "_collect") for part in parts_of(provider))
    shortest = min(intervals, default=math.inf)
    return math.ceil(shortest / 1000) if math.isfinite(shortest) else 0 if is_only_scraped else None
