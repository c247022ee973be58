"""Turns a rank's record into batches for the SDK's exporters, for `replay`."""

from __future__ import annotations

import importlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import msgspec
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_train._internal.core import intervals
from otel_train._internal.records.lines import Lines
from otel_train._internal.records.ranks import Rank
from otel_train._internal.replay.metric_requests import SCOPE, MetricRequests
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.sinks.otel.providers import logs
from otel_train._internal.sinks.otel.spans import RunTrace, WallClock
from otel_train._internal.sinks.points import known, setup_attributes
from otel_train._internal.sinks.record.lines import SPAN_LINES

Request: TypeAlias = tuple[str, Any, int]  # its signal, what its exporter takes, and how many things it holds

_sdk_logs = importlib.import_module(logs.__name__.replace(".", ".sdk."))  # it was renamed along with the API's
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


class RankRequests:
    def __init__(self, rank: Rank) -> None:
        self._rank, header = rank, rank.header
        self._common = known({catalog.RUN_ID: header.run_id, catalog.RUN_NAME: header.name, catalog.RANK: header.rank})
        self._clock = WallClock(rank.started)
        self._resource = Resource.create({"service.instance.id": f"{header.run_id}-{header.rank}"})
        seed = ascii((header.run_id, header.rank, header.started))
        provider = TracerProvider(sampling.ALWAYS_ON, self._resource, False, id_generator=_SeededIds(seed))
        self._ended = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._ended))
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
        yield from _batches("TRACES", self._ended.get_finished_spans(), _BATCH)
        if end := self._rank.end:
            severity = "ERROR" if end.state == "failed" else "INFO"
            events.append(lines.Event(end.time, catalog.END_EVENT, self._rank.latest.step, severity, "", {**ending}))
        yield from _batches("LOGS", list(map(self._log, events)), _BATCH // 10)  # smaller: an event may hold a stack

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

    def _log(self, event: lines.Event) -> Any:
        severity = event.severity if event.severity in ("WARN", "ERROR") else "INFO"
        record = logs.LogRecord(
            timestamp=self._clock.nanoseconds(event.time),
            context=trace.set_span_in_context(self._trace.run_span),
            severity_text=severity,
            severity_number=logs.SeverityNumber[severity],
            body=event.text or event.name,
            attributes=known({**self._common, **event.attributes, catalog.STEP_NUMBER: event.step}),
            event_name=event.name,
        )
        return _sdk_logs.ReadableLogRecord(record, self._resource, SCOPE)


def _batches(signal: str, things: Sequence[Any], size: int) -> Iterator[Request]:
    for start in range(0, len(things), size):
        yield signal, (batch := things[start : start + size]), len(batch)


def _interval(span: lines.Span) -> intervals.AnyInterval:
    fields: dict[str, Any] = msgspec.structs.asdict(span) | {"parent": None}
    if isinstance(span, lines.Step):
        fields["seconds"] = {phase: fields.pop(phase) for phase in phases.IN_STEP}
        fields["peer_waits"] = None if fields.pop("peer_wait") is None else {"other": span.peer_wait}
    elif isinstance(span, lines.Epoch):  # a value that was not finite is null, and is left out
        fields["losses"] = 0 if span.loss_sum is None else span.losses
        fields["scalars"] = known(span.scalars)
    return _INTERVALS[type(span)](**fields)
