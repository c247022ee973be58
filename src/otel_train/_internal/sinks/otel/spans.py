"""Builds a run's spans after the fact, from its finished intervals and with their times."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, StatusCode

from otel_train._internal.core.intervals import AnyInterval, Checkpoint, Epoch, Evaluation, Interval, Stage, Step
from otel_train._internal.core.pending import value_of
from otel_train._internal.schema import catalog, phases
from otel_train._internal.sinks.points import Attributes, known
from otel_train._internal.sinks.thinning import StepThinning, span_limit
from otel_train._internal.util.rate_limit import RateLimit
from otel_train._internal.version import __version__

MAX_TRACE_SPANS = 5000
_MAX_EPOCH_SCALARS = 100  # past 128 attributes the SDK drops the oldest, which name the run
_NAMES: dict[type, str] = {
    Step: catalog.STEP_SPAN,
    Stage: catalog.STAGE_SPAN,
    Epoch: catalog.EPOCH_SPAN,
    Evaluation: catalog.EVALUATION_SPAN,
    Checkpoint: catalog.CHECKPOINT_SPAN,
}
_STEP_PHASES = {phase: catalog.filled(catalog.STEP_PHASE, phase) for phase in (*phases.IN_STEP, "stalled")}


class WallClock:
    """Turns the core's monotonic seconds into nanoseconds since the epoch."""

    def __init__(self, offset: float | None = None) -> None:
        self._offset = time.time() - time.perf_counter() if offset is None else offset

    def resync(self) -> None:
        # Only after a real jump, such as a laptop's sleep: jitter would push children outside their parents.
        offset = time.time() - time.perf_counter()
        if abs(offset - self._offset) > 1:
            self._offset = offset

    def nanoseconds(self, moment: float) -> int:
        return int(moment * 1e9) + int(self._offset * 1e9)


class RunTrace:
    def __init__(
        self,
        provider: Any,
        common: Attributes,
        clock: WallClock,
        start: float,
        parent: Span,
        step_spans: str,
        quiet: bool = False,
        send: Callable[[Callable[[], None]], None] = lambda export: export(),
    ) -> None:
        self._send = send
        self._tracer = provider.get_tracer("otel_train", __version__)
        self._common = common
        self._clock = clock
        self._steps = StepThinning(step_spans, quiet=quiet)
        self._limits: defaultdict[type, RateLimit] = defaultdict(lambda: span_limit(quiet))
        self._open: dict[Interval, Span | None] = {}  # None for one that gets no span
        self._parts = self._spans_in_trace = 1
        self.run_span = self._root = self._start(catalog.RUN_SPAN, start, parent)

    def add(self, interval: AnyInterval) -> None:
        if isinstance(interval, Step):
            if not self._steps.wants(interval) and interval not in self._open:
                return
            span: Span | None = self._open.pop(interval, None) or self._start_interval(interval)
        else:
            span = self._span_of(interval)
            del self._open[interval]
            interval.sent = True
        if span is None:
            return
        span.set_attributes(_attributes(interval))
        nonfinite = isinstance(interval, Step) and interval.nonfinite
        self._end(span, interval.end, interval.error or ("nonfinite_loss" if nonfinite else None))

    def enclosing(self, interval: Interval | None) -> Span:
        """The span of an interval that is still open, or of the nearest one around it that has one."""
        if isinstance(interval, Step) and interval not in self._open:
            if not self._steps.wants_from_its_start():
                return self.enclosing(interval.parent)
            self._open[interval] = self._start_interval(interval)
        span = None if interval is None else self._span_of(interval)
        if span is None or span.get_span_context().trace_id != self._root.get_span_context().trace_id:
            return self._root
        return span

    def close(self, end: float, attributes: Attributes, error: str | None) -> None:
        for interval, span in self._open.items():
            if span is not None:
                self._end(span, interval.end or end, None)
        self._open.clear()
        if self._root is not self.run_span:
            self._end(self._root, end, None)
        self.run_span.set_attributes(attributes)
        self._end(self.run_span, end, error)

    def _span_of(self, interval: Interval) -> Span | None:
        if interval not in self._open:
            wanted = self._limits[type(interval)].take(interval.start)
            self._open[interval] = self._start_interval(interval) if wanted else None
        return self._open[interval]

    def _start_interval(self, interval: Interval) -> Span:
        # Room is left for the intervals around this one, which may not have their spans yet.
        if self._spans_in_trace >= MAX_TRACE_SPANS - 4:
            self._begin_part(interval.start)
        parent = interval.parent
        span = self._root if parent is None or parent.sent else self.enclosing(parent)
        self._spans_in_trace += 1
        start = interval.start if parent is None else max(interval.start, parent.start)
        return self._start(_NAMES[type(interval)], start, span)

    def _begin_part(self, start: float) -> None:
        if self._root is not self.run_span:
            self._end(self._root, start, None)
        self._parts += 1
        self._spans_in_trace = 1
        self._root = self._start(catalog.PART_SPAN, start, trace.INVALID_SPAN, Link(self.run_span.get_span_context()))
        self._root.set_attribute(catalog.RUN_PART, self._parts)

    def _start(self, name: str, start: float, parent: Span, *links: Link) -> Span:
        span: Span = self._tracer.start_span(
            name,
            trace.set_span_in_context(parent, Context()),
            attributes=self._common,
            links=links,
            start_time=self._clock.nanoseconds(start),
        )
        return span

    def _end(self, span: Span, end: float, error: str | None) -> None:
        if error:
            span.set_attribute(catalog.ERROR_TYPE, error)
            span.set_status(StatusCode.ERROR, error)
        self._send(functools.partial(span.end, self._clock.nanoseconds(end)))


def _attributes(interval: AnyInterval) -> Attributes:
    if isinstance(interval, Step):
        samples, tokens = value_of(interval.samples), value_of(interval.tokens)
        return known(
            {
                catalog.STEP_NUMBER: interval.number,
                catalog.STEP_COUNT: interval.count if interval.count > 1 else None,
                catalog.LOSS.name: value_of(interval.loss),
                catalog.SAMPLES.name: None if samples is None else round(samples),
                catalog.TOKENS.name: None if tokens is None else round(tokens),
                catalog.STEP_DURATION.name: interval.duration / interval.count or None,
                catalog.PROFILE_PATH: interval.profile,
                catalog.MICRO_STEPS: interval.micro_steps or None,
                **{_STEP_PHASES[phase]: seconds or None for phase, seconds in interval.seconds.items()},
                _STEP_PHASES["stalled"]: interval.stalled or None,
                catalog.STEP_PEER_WAIT: interval.peer_wait,
            }
        )
    if isinstance(interval, Epoch):
        scalars = list(interval.scalars.items())[:_MAX_EPOCH_SCALARS]
        return known(
            {
                **{catalog.filled(catalog.EPOCH_SCALAR, name): value for name, value in scalars},
                catalog.EPOCH_NUMBER: interval.number,
                catalog.STEPS.name: interval.steps,
                catalog.MEAN_LOSS: interval.loss_sum / interval.losses if interval.losses else None,
            }
        )
    if isinstance(interval, Stage):
        return {catalog.STAGE_NAME: interval.name}
    if isinstance(interval, Evaluation):
        return {catalog.STEP_NUMBER: interval.step_number}
    return known(
        {
            catalog.STEP_NUMBER: interval.step_number,
            catalog.OPERATION: interval.operation,
            catalog.PATH: interval.path,
            catalog.CHECKPOINT_SIZE.name: interval.size,
        }
    )
