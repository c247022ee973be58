"""Gives every pipeline the callback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments


class PipelineProbe(FrameworkProbe):
    name = "watching dmlcloud"

    def install(self) -> None:
        self.surround(self.module.Pipeline, "run", _with_callback)


@contextlib.contextmanager
def _with_callback(given: Arguments) -> Iterator[None]:
    from otel_train.instrumentation.dmlcloud.callback import TelemetryCallback, ours_in

    if ours_in(given["self"]) is None:
        given["self"].add_callback(TelemetryCallback())
    yield
