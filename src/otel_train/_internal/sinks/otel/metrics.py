"""The metric instruments. All but the histograms are observed from a run's latest figures."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections import Counter, defaultdict
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Observation

from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric
from otel_train._internal.sinks.otel.sources import Source, Sources, values_of
from otel_train._internal.sinks.points import Attributes
from otel_train._internal.version import __version__

# Not empty, or the SDK would fall back on the current context.
_NO_SPAN = Context({"otel_train": True})
# The SDK's default limit for one metric. Past it, new series are merged into one without attributes.
_MAX_SERIES = 2000


class Instruments(Sources):
    """One set for each provider: an observable instrument made twice ignores its second callback."""

    def __init__(self, provider: Any) -> None:
        super().__init__()
        self._provider = weakref.proxy(provider)
        self._process = os.getpid()
        self._observations: dict[Metric, list[Observation]] = {}
        self._histograms: dict[Metric, Any] = {}
        self._observed: list[Any] = []
        meter = provider.get_meter("otel_train", __version__)
        for metric in catalog.METRICS:
            if metric.kind == "histogram":
                self._histograms[metric] = meter.create_histogram(
                    metric.name,
                    metric.unit,
                    metric.description,
                    explicit_bucket_boundaries_advisory=catalog.bounds_of(metric),
                )
                continue
            create = {
                "counter": meter.create_observable_counter,
                "updowncounter": meter.create_observable_up_down_counter,
                "gauge": meter.create_observable_gauge,
            }[metric.kind]
            callbacks = [functools.partial(self._observe, metric)]
            self._observed.append(create(metric.name, callbacks, metric.unit, metric.description))

    def record(self, metric: Metric, value: float, attributes: Attributes) -> None:
        self._histograms[metric].record(value, attributes, _NO_SPAN)

    def clear(self) -> None:
        """Nothing that has been added or recorded is exported again."""
        self._sources = {}
        # The SDK has no public way to clear a histogram.
        with contextlib.suppress(AttributeError):
            for storage in self._provider._measurement_consumer._reader_storages.values():
                for histogram in self._histograms.values():
                    storage._instrument_view_instrument_matches.pop(histogram, None)
        self._process = os.getpid()

    def _observe(self, metric: Metric, _: CallbackOptions) -> list[Observation]:
        # Callbacks run in order, so the first takes one consistent view for them all.
        if metric is catalog.METRICS[0]:
            while self._process != os.getpid():  # the SDK's fork handler, which starts this thread, runs before ours
                time.sleep(0.001)
            self._observations = self._observe_newest_runs()
        return self._observations.get(metric, [])

    def _observe_newest_runs(self) -> dict[Metric, list[Observation]]:
        """The newest, and as many whole runs before it as the SDK has room for."""
        observations: dict[Metric, list[Observation]] = defaultdict(list)
        series: Counter[Metric] = Counter()
        left_out = set()
        for source, common in reversed(self.runs()):
            values = list(values_of(source, common))
            series.update(metric for metric, _, _ in values)
            if observations and max(series.values()) > _MAX_SERIES:
                left_out.add(source)
                continue
            for metric, value, attributes in values:
                observations[metric].append(Observation(value, attributes, _NO_SPAN))
        self._forget_old_runs(left_out)
        return observations

    def _forget_old_runs(self, left_out: set[Source]) -> None:
        """The SDK keeps each series that it has ever seen, and has no public way to drop one."""
        with contextlib.suppress(AttributeError):
            storages = self._provider._measurement_consumer._reader_storages.values()
            tables = [storage._instrument_view_instrument_matches for storage in storages]
            ours = [*self._observed, *self._histograms.values()]
            for match in [each for table in tables for instrument in ours for each in table.get(instrument, ())]:
                with match._lock:
                    # Read under the lock, since a run may begin meanwhile. None is for a view that drops the id.
                    kept = {None, *(common[catalog.RUN_ID] for source, common in self.runs() if source not in left_out)}
                    for key, series in list(match._attributes_aggregation.items()):
                        if series._attributes.get(catalog.RUN_ID) not in kept:
                            del match._attributes_aggregation[key]
