"""Joins a run to the spans around it, and to the script's own spans inside it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator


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
    return trace.get_current_span(TraceContextTextMapPropagator().extract(carrier, context.Context()))
