"""Turns a rank's recorded figures into OTLP metric requests, for `replay`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE, AGGREGATION_TEMPORALITY_DELTA
from opentelemetry.sdk.resources import Resource

from otel_train._internal.records.ranks import Rank
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.settings import otlp_variable
from otel_train._internal.sinks.otel.spans import WallClock
from otel_train._internal.sinks.points import Attributes, gpu_attributes
from otel_train._internal.sinks.record.lines import IN_PROGRESS
from otel_train._internal.version import __version__

_PROGRESS_SECONDS = 15.0
_BATCH = 2000
_METRICS = {metric.name: metric for metric in catalog.METRICS}
_DELTA_KINDS = {"delta": ("counter", "histogram"), "lowmemory": ("histogram",)}  # live, our counters are observable
_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value"}


class MetricRequests:
    """Points go out in order of time, since a backend may refuse one that is older than one it has."""

    def __init__(self, rank: Rank, common: Attributes, clock: WallClock, resource: Resource) -> None:
        self._rank, self._common, self._clock, self._resource = rank, common, clock, resource
        self._sent_until = self._read_until = -1.0
        preference = otlp_variable(os.environ, "METRICS", "TEMPORALITY_PREFERENCE").lower()
        self._as_deltas = _DELTA_KINDS.get(preference, ())
        self._sent: dict[Any, tuple[float, list[Any]]] = {}  # each such series' latest time and totals
        self._begin()

    def add(self, line: lines.Progress | lines.Reading) -> bool:
        """Returns whether there is now enough for a request. The run's final values are left to `close`."""
        if line.time < self._rank.latest.time:
            if isinstance(line, lines.Reading):
                self._reading(line)
            elif self._sent_until < 0 or line.time >= self._sent_until + _PROGRESS_SECONDS:
                self._progress(line, "running")
        return self._count >= _BATCH

    def close(self) -> None:
        rank = self._rank
        if reading := rank.whole_reading():
            self._reading(reading)
        self._progress(rank.latest, rank.end.state if rank.end else "running")

    def take(self) -> tuple[bytes, int]:
        taken = self._request.SerializeToString(), self._count
        self._begin()
        return taken

    def _begin(self) -> None:
        self._request, self._count = ExportMetricsServiceRequest(), 0
        self._scope = scoped(self._request.resource_metrics.add(), "scope_metrics", self._resource)
        self._series: dict[str, Any] = {}

    def _progress(self, line: lines.Progress, state: str) -> None:
        self._sent_until = line.time
        for point in _progress_points(line, state):
            self._number(line.time, *point)

    def _reading(self, line: lines.Reading) -> None:
        if line.time <= self._read_until:
            return
        self._read_until = line.time
        self._number(line.time, catalog.RUN_INFO.name, 1, line.info)
        for point in line.points:
            self._number(line.time, *point)
        for gpu in line.gpus:
            for name, value, attributes in gpu.points:
                self._number(line.time, name, value, {**gpu_attributes(gpu.id, gpu.name), **attributes})
        for each in line.histograms:
            if _kind(each.name) == "histogram" and sum(each.counts) < 2**63:
                point, (total, *counts) = self._point(line.time, each.name, each.attributes, [each.sum, *each.counts])
                point.count, point.sum = sum(counts), total
                point.bucket_counts.extend(counts)
                point.explicit_bounds.extend(each.bounds)

    def _number(self, time: float, name: str, value: float | None, attributes: Mapping[str, Any]) -> None:
        if value is not None and _kind(name) not in (None, "histogram"):
            point, (value,) = self._point(time, name, attributes, [value])
            setattr(point, "as_int" if isinstance(value, int) else "as_double", value)

    def _point(self, time: float, name: str, attributes: Mapping[str, Any], totals: list[Any]) -> tuple[Any, list[Any]]:
        """A new point, and what it is to hold: the totals, or what they have grown by."""
        start, values, is_delta = 0.0, totals, _kind(name) in self._as_deltas
        if is_delta:
            start, before = self._sent.get(key := (name, *attributes.items()), (0.0, []))
            if len(before) == len(totals):
                totals = [max(pair) for pair in zip(totals, before, strict=True)]
                values = [now - then for now, then in zip(totals, before, strict=True)]
            self._sent[key] = time, totals
        if name not in self._series:
            metric = _METRICS[name]
            added = self._scope.metrics.add(name=name, unit=metric.unit, description=metric.description)
            data = self._series[name] = getattr(added, "sum" if "counter" in metric.kind else metric.kind)
            if metric.kind != "gauge":
                data.aggregation_temporality = (
                    AGGREGATION_TEMPORALITY_DELTA if is_delta else AGGREGATION_TEMPORALITY_CUMULATIVE
                )
            if metric.kind == "counter":
                data.is_monotonic = True
        self._count += 1
        point = self._series[name].data_points.add(
            start_time_unix_nano=self._clock.nanoseconds(start),
            time_unix_nano=self._clock.nanoseconds(time),
            attributes=key_values({**self._common, **attributes}),
        )
        return point, values


def _kind(name: str) -> str | None:
    return _METRICS[name].kind if name in _METRICS else None


def _progress_points(line: lines.Progress, state: str) -> Iterator[lines.Point]:
    for field, metric in IN_PROGRESS.items():
        if state == "running" or field not in ("idle", "remaining"):
            yield metric.name, getattr(line, field), {}
    for phase in phases.NAMES:
        yield catalog.PHASE_TIME.name, getattr(line, phase) or None, {catalog.PHASE_NAME: phase}
    for each in catalog.STATES:
        yield catalog.RUN_STATUS.name, int(each == state), {catalog.RUN_STATE: each}


def scoped(holder: Any, field: str, resource: Resource) -> Any:
    """Fills in a request's resource, and returns its one instrumentation scope."""
    holder.resource.attributes.extend(key_values(resource.attributes))
    added = getattr(holder, field).add()
    added.scope.name, added.scope.version = "otel_train", __version__
    return added


def key_values(attributes: Mapping[str, Any]) -> list[KeyValue]:
    return [KeyValue(key=name, value=_any_value(value)) for name, value in attributes.items() if value is not None]


def _any_value(value: Any) -> AnyValue:
    field = _FIELDS.get(type(value))
    return AnyValue(**{field: value}) if field else AnyValue(string_value=str(value))
