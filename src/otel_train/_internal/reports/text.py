"""Makes text from a record safe to show: it may hold terminal escapes, or be very long."""

from __future__ import annotations

from otel_train._internal.util.diagnostics import printable, say


def escaped(value: object) -> str:
    return printable(str(value), 2000)


def tell(message: object) -> None:
    """Prints one line on stderr."""
    say(escaped(message))
