"""The metric instruments. All but the histograms are observed from a run's latest figures."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections import defaultdict
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Observation

from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric
from otel_train._internal.sinks.points import Attributes
from otel_train._internal.sinks.sources import Source, Sources
from otel_train._internal.version import __version__

# Not empty, or the SDK would fall back on the current context.
_NO_SPAN = Context({"otel_train": True})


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

    def add(self, source: Source, common: Attributes) -> None:
        before = self._run_ids()
        super().add(source, common)
        if dropped := before - self._run_ids():
            self._forget(dropped)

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

    def _run_ids(self) -> set[object]:
        return {common[catalog.RUN_ID] for common, _ in self._sources.values()}

    def _forget(self, run_ids: set[object]) -> None:
        """The SDK keeps each series that it has ever seen, and past 2,000 of one metric it merges the new ones."""
        with contextlib.suppress(AttributeError):
            storages = self._provider._measurement_consumer._reader_storages.values()
            tables = [storage._instrument_view_instrument_matches for storage in storages]
            for match in [each for table in tables for observed in self._observed for each in table.get(observed, ())]:
                with match._lock:
                    for key, series in list(match._attributes_aggregation.items()):
                        if series._attributes.get(catalog.RUN_ID) in run_ids:
                            del match._attributes_aggregation[key]

    def _observe(self, metric: Metric, _: CallbackOptions) -> list[Observation]:
        # Callbacks run in order, so the first takes one consistent view for them all.
        if metric is catalog.METRICS[0]:
            while self._process != os.getpid():  # the SDK's fork handler, which starts this thread, runs before ours
                time.sleep(0.001)
            observations = defaultdict(list)
            for each, value, attributes in self.values():
                observations[each].append(Observation(value, attributes, _NO_SPAN))
            self._observations = observations
        return self._observations.get(metric, [])
