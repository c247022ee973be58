"""Turns a rank's recorded figures into the SDK's metric data, for `replay`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_train._internal.records.ranks import Rank
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.schema.settings import otlp_variable
from otel_train._internal.sinks.otel.spans import WallClock
from otel_train._internal.sinks.points import Attributes, gpu_attributes, known
from otel_train._internal.sinks.record.lines import IN_PROGRESS
from otel_train._internal.version import __version__

SCOPE = InstrumentationScope("otel_train", __version__)
_PROGRESS_SECONDS = 15.0
_BATCH = 2000
_METRICS = {metric.name: metric for metric in catalog.METRICS}
_DELTA_KINDS = {"delta": ("counter", "histogram"), "lowmemory": ("histogram",)}  # live, our counters are observable


class MetricRequests:
    """The SDK's instruments can't be given a time, so the points and their deltas are made here.

    Points go out in order of time, since a backend may refuse one that is older than one it has.
    """

    def __init__(self, rank: Rank, common: Attributes, clock: WallClock, resource: Resource) -> None:
        self._rank, self._common, self._clock, self._resource = rank, common, clock, resource
        self._sent_until = self._read_until = -1.0
        preference = otlp_variable(os.environ, "METRICS", "TEMPORALITY_PREFERENCE").lower()
        self._as_deltas = _DELTA_KINDS.get(preference, ())
        self._sent: dict[Any, tuple[float, list[Any]]] = {}  # each such series' latest time and totals
        self._points: defaultdict[str, list[Any]] = defaultdict(list)
        self._count = 0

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

    def take(self) -> tuple[export.MetricsData, int]:
        scope = export.ScopeMetrics(SCOPE, [self._metric(*each) for each in self._points.items()], "")
        count, self._count, self._points = self._count, 0, defaultdict(list)
        return export.MetricsData([export.ResourceMetrics(self._resource, [scope], "")]), count

    def _metric(self, name: str, points: list[Any]) -> export.Metric:
        metric = _METRICS[name]
        temporality = export.AggregationTemporality["DELTA" if metric.kind in self._as_deltas else "CUMULATIVE"]
        data: export.DataT
        if metric.kind == "gauge":
            data = export.Gauge(points)
        elif metric.kind == "histogram":
            data = export.Histogram(points, temporality)
        else:
            data = export.Sum(points, temporality, is_monotonic=metric.kind == "counter")
        return export.Metric(name, metric.description, metric.unit, data)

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
                where, (total, *counts) = self._point(line.time, each.name, each.attributes, [each.sum, *each.counts])
                made = export.HistogramDataPoint(*where, sum(counts), total, counts, each.bounds, min=None, max=None)
                self._points[each.name].append(made)

    def _number(self, time: float, name: str, value: float | None, attributes: Mapping[str, Any]) -> None:
        if value is not None and _kind(name) not in (None, "histogram"):
            where, (amount,) = self._point(time, name, attributes, [value])
            self._points[name].append(export.NumberDataPoint(*where, amount))

    def _point(
        self, time: float, name: str, attributes: Mapping[str, Any], totals: list[Any]
    ) -> tuple[tuple[Attributes, int, int], list[Any]]:
        """A new point's attributes, start and time; and what it is to hold: the totals, or what they have grown by."""
        start, values = 0.0, totals
        if _kind(name) in self._as_deltas:
            start, before = self._sent.get(key := (name, *attributes.items()), (0.0, []))
            if len(before) == len(totals):
                totals = [max(pair) for pair in zip(totals, before, strict=True)]
                values = [now - then for now, then in zip(totals, before, strict=True)]
            self._sent[key] = time, totals
        self._count += 1
        nanoseconds = self._clock.nanoseconds
        return (known({**self._common, **attributes}), nanoseconds(start), nanoseconds(time)), values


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
