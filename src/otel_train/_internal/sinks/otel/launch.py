"""The span of a driver that starts its workers' runs, and trains nothing itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_train._internal.host.endings import error_name
from otel_train._internal.schema import catalog
from otel_train._internal.sinks.otel import context
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.version import __version__


@contextlib.contextmanager
def launch_span(provider: Any, name: str) -> Iterator[dict[str, str]]:
    """Gives the variables that make it the parent of a worker's run."""
    if provider is None:
        yield {}
        return
    parent = trace.set_span_in_context(context.parent_span(trace.get_current_span()), Context())
    tracer = provider.get_tracer("otel_train", __version__)
    span = tracer.start_span(catalog.LAUNCH_SPAN, parent, attributes={catalog.RUN_NAME: printable(name)})
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(span, Context()))
    try:
        yield {key.upper(): value for key, value in carrier.items()}
    except BaseException as error:
        if cause := error_name(error):
            span.set_attribute(catalog.ERROR_TYPE, cause)
            span.set_status(trace.StatusCode.ERROR, cause)
        raise
    finally:
        span.end()
