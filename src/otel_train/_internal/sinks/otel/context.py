"""Joins a run to the spans around it, and to the script's own spans inside it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_train._internal.host.endings import error_name
from otel_train._internal.schema import catalog
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.version import __version__


class MovingSpan(Span):
    """The current span during a run. It finds the innermost open step, epoch or run only when it is used.

    So no context is switched on any step, and a script with no spans of its own pays nothing.
    """

    def __init__(self, look_up: Callable[[], Span | None], outer: Span) -> None:
        self.look_up: Callable[[], Span | None] | None = look_up
        self.outer = outer

    def _span(self) -> Span:
        look_up = self.look_up
        return (look_up() if look_up else None) or self.outer

    def get_span_context(self) -> SpanContext:
        return self._span().get_span_context()

    def is_recording(self) -> bool:
        return self._span().is_recording()

    def set_attribute(self, *args: Any, **kwargs: Any) -> None:
        self._span().set_attribute(*args, **kwargs)

    def set_attributes(self, *args: Any, **kwargs: Any) -> None:
        self._span().set_attributes(*args, **kwargs)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        self._span().add_event(*args, **kwargs)

    def add_link(self, *args: Any, **kwargs: Any) -> None:
        self._span().add_link(*args, **kwargs)

    def set_status(self, *args: Any, **kwargs: Any) -> None:
        self._span().set_status(*args, **kwargs)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        self._span().record_exception(*args, **kwargs)

    def update_name(self, name: str) -> None:
        """The names of a run's spans are fixed."""

    def end(self, end_time: int | None = None) -> None:
        """The run ends its own spans."""

    def make_current(self) -> bool:
        """Returns whether it is now current. An open span of the script's own stays current instead."""
        current = trace.get_current_span()
        if current is not self and (_plain(current) is self.outer or _plain(current) is trace.INVALID_SPAN):
            context.attach(trace.set_span_in_context(self))
            return True
        return current is self


def _plain(span: Span) -> Span:
    return span.outer if isinstance(span, MovingSpan) else span


def outer_span(started_by: int) -> Span:
    """The script's current span, unless it began after that time and so belongs inside the run."""
    span = _plain(trace.get_current_span())
    return span if (getattr(span, "start_time", None) or 0) <= started_by else trace.INVALID_SPAN


def parent_span(outer: Span) -> Span:
    if outer.get_span_context().is_valid:
        return outer
    carrier = {name: os.environ.get(name.upper(), "").strip() for name in ("traceparent", "tracestate")}
    carrier = {name: value for name, value in carrier.items() if value}
    return trace.get_current_span(TraceContextTextMapPropagator().extract(carrier, Context()))


@contextlib.contextmanager
def launch_span(provider: Any, name: str) -> Iterator[dict[str, str]]:
    """For a driver that trains nothing itself. Gives the variables that make its span the parent of a worker's run."""
    if provider is None:
        yield {}
        return
    parent = trace.set_span_in_context(parent_span(trace.get_current_span()), Context())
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
