"""Turns a rank's record into OTLP requests, for `replay`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_train._internal.core import intervals
from otel_train._internal.records.lines import Lines
from otel_train._internal.records.ranks import Rank
from otel_train._internal.replay.metric_requests import MetricRequests, key_values, scoped
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.sinks.otel.spans import RunTrace, WallClock
from otel_train._internal.sinks.points import known, setup_attributes
from otel_train._internal.sinks.record.lines import SPAN_LINES

Request: TypeAlias = tuple[str, bytes, int]  # its signal, its body, and how many things it holds

_BATCH = 500
_INTERVALS = {line: interval for interval, line in SPAN_LINES.items()}
# Outermost first. A parent must come before its child here, so that a damaged record can't make a cycle.
_NESTING = intervals.Stage, intervals.Epoch, intervals.Evaluation, intervals.Checkpoint, intervals.Step


class _SeededIds(IdGenerator):
    """A second replay gives the same ids, so a backend can tell that it has them."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def generate_span_id(self) -> int:
        return self._random.randrange(1, 2**64)

    def generate_trace_id(self) -> int:
        return self._random.randrange(1, 2**128)


class _SpanCollector(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class RankRequests:
    def __init__(self, rank: Rank) -> None:
        self._rank, header = rank, rank.header
        self._common = known({catalog.RUN_ID: header.run_id, catalog.RUN_NAME: header.name, catalog.RANK: header.rank})
        self._clock = WallClock(rank.started)
        self._resource = Resource.create({"service.instance.id": f"{header.run_id}-{header.rank}"})
        seed = ascii((header.run_id, header.rank, header.started))
        provider = TracerProvider(sampling.ALWAYS_ON, self._resource, False, id_generator=_SeededIds(seed))
        provider.add_span_processor(ended := _SpanCollector())
        self._ended = ended.spans
        self._trace = RunTrace(provider, self._common, self._clock, 0.0, trace.INVALID_SPAN, "all")

    def requests(self) -> Iterator[Request]:
        metrics = MetricRequests(self._rank, self._common, self._clock, self._resource)
        spans: list[lines.Span] = []
        events: list[lines.Event] = []
        for line in (line for batch in Lines(self._rank.path).unread() for line in batch):
            if isinstance(line, lines.Interval):
                spans.append(line)
            elif isinstance(line, lines.Event):
                events.append(line)
            elif isinstance(line, lines.Progress | lines.Reading) and metrics.add(line):
                yield "METRICS", *metrics.take()
        metrics.close()
        yield "METRICS", *metrics.take()
        ending = self._ending()
        self._build_spans(spans, ending)
        for start in range(0, len(self._ended), _BATCH):
            batch = self._ended[start : start + _BATCH]
            yield "TRACES", encode_spans(batch).SerializeToString(), len(batch)
        if end := self._rank.end:
            severity = "ERROR" if end.state == "failed" else "INFO"
            events.append(lines.Event(end.time, catalog.END_EVENT, self._rank.latest.step, severity, "", {**ending}))
        for start in range(0, len(events), _BATCH // 10):  # smaller batches: an event may hold a stack
            yield self._events(events[start : start + _BATCH // 10])

    def _ending(self) -> dict[str, Any]:
        end = self._rank.end
        if end is None:
            return {}
        names = catalog.RUN_STATE, catalog.STOP_REASON, catalog.ERROR_TYPE, catalog.EXIT_CODE
        return known(dict(zip(names, (end.state, end.stop_reason, end.error, end.exit_code), strict=True)))

    def _build_spans(self, spans: list[lines.Span], ending: dict[str, Any]) -> None:
        rank = self._rank
        rebuilt = [_interval(span) for span in spans]
        # A line names its parent by its start. Of those that start together, the outermost is written last and wins.
        by_start = {each.start: each for each in rebuilt if not isinstance(each, intervals.Step)}
        for span, interval in zip(spans, rebuilt, strict=True):
            parent = None if span.parent is None else by_start.get(span.parent)
            can_hold = parent is not None and _NESTING.index(type(parent)) < _NESTING.index(type(interval))
            interval.parent = parent if can_hold else None
        for interval in rebuilt:
            self._trace.add(interval)
        latest = rank.latest
        attributes = {
            **setup_attributes(rank.hyperparameters, rank.code),
            **(rank.reading.info if rank.reading else {}),
            catalog.STEPS.name: latest.steps,
            catalog.SAMPLES.name: latest.samples,
            catalog.TOKENS.name: latest.tokens,
            catalog.FLOPS.name: latest.flops,
            **{metric.name: rank.value(metric) for metric in (catalog.COST, catalog.NONFINITE_STEPS)},
            catalog.STEP_NUMBER: latest.step,
            **ending,
        }
        error = {"failed": ending.get(catalog.ERROR_TYPE), "killed": "killed"}.get(rank.state)
        self._trace.close(rank.elapsed, known(attributes), error)

    def _events(self, events: list[lines.Event]) -> Request:
        request = ExportLogsServiceRequest()
        scope = scoped(request.resource_logs.add(), "scope_logs", self._resource)
        run = self._trace.run_span.get_span_context()
        for event in events:
            severity = event.severity if event.severity in ("WARN", "ERROR") else "INFO"
            log = LogRecord(
                time_unix_nano=self._clock.nanoseconds(event.time),
                event_name=event.name,
                severity_text=severity,
                severity_number=getattr(SeverityNumber, f"SEVERITY_NUMBER_{severity}"),
                attributes=key_values({**self._common, **event.attributes, catalog.STEP_NUMBER: event.step}),
                trace_id=run.trace_id.to_bytes(16, "big"),
                span_id=run.span_id.to_bytes(8, "big"),
            )
            log.body.string_value = event.text or event.name
            scope.log_records.append(log)
        return "LOGS", request.SerializeToString(), len(events)


def _interval(span: lines.Span) -> intervals.AnyInterval:
    fields: dict[str, Any] = msgspec.structs.asdict(span) | {"parent": None}
    if isinstance(span, lines.Step):
        fields["seconds"] = {phase: fields.pop(phase) for phase in phases.IN_STEP}
        fields["peer_waits"] = None if fields.pop("peer_wait") is None else {"other": span.peer_wait}
    elif isinstance(span, lines.Epoch):  # a value that was not finite is null, and is left out
        fields["losses"] = 0 if span.loss_sum is None else span.losses
        fields["scalars"] = known(span.scalars)
    return _INTERVALS[type(span)](**fields)
