"""Keeps the OpenTelemetry SDK's habits away from the training."""

from __future__ import annotations

import logging
import random
import sys
import time

from otel_train._internal.sinks.providers import endpoint_named
from otel_train._internal.util.diagnostics import warn_once
from otel_train._internal.util.redaction import redacted

# Stateless, so forked children and ranks with one seed never draw the same ids.
_private_random = random.SystemRandom()
_COMPLAINERS = (
    "opentelemetry.exporter.otlp",
    "opentelemetry.sdk._shared_internal",
    "opentelemetry.sdk.metrics._internal.export",
)
_RECENT_SECONDS = 15.0


def isolate_random() -> None:
    """The SDK draws ids, retry jitter and exemplars from the global generator that the script seeds."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("opentelemetry.sdk.", "opentelemetry.exporter.")):
            namespace = getattr(module, "__dict__", {})
            if namespace.get("random") is random:
                namespace["random"] = _private_random
            if namespace.get("randrange") is random.randrange:
                namespace["randrange"] = _private_random.randrange


class _Complaints(logging.Filter):
    """The exporters log every retry of every signal. One line says as much."""

    latest = float("-inf")
    nobody_asked = False  # what fails is the SDK's default endpoint

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        self.latest = time.monotonic()
        error = record.exc_info[1] if record.exc_info else None
        cause = " ".join(redacted(f"{record.getMessage()} {error or ''}").split())[:300]
        self.nobody_asked = self.nobody_asked or ("localhost" in cause and not endpoint_named())
        if logging.getLogger(record.name).isEnabledFor(logging.DEBUG):
            return True
        if self.nobody_asked:
            warn_once("no collector answers on localhost; set OTEL_EXPORTER_OTLP_ENDPOINT to export", "export")
        else:
            warn_once(f"export is failing, and further failures will not be shown: {cause}", "export")
        return False


_complaints = _Complaints()


def condense_complaints() -> None:
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_COMPLAINERS):
            logging.getLogger(name).addFilter(_complaints)


def export_is_failing() -> bool:
    return time.monotonic() - _complaints.latest < _RECENT_SECONDS


def there_is_no_collector() -> bool:
    return _complaints.nobody_asked and export_is_failing()
