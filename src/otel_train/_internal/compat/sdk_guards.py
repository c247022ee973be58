"""Keeps the OpenTelemetry SDK away from the script's random state and its log."""

from __future__ import annotations

import functools
import logging
import os
import random
import sys
import time

from otel_train._internal.compat import patches
from otel_train._internal.schema.settings import endpoint_named
from otel_train._internal.util.diagnostics import warn_once
from otel_train._internal.util.redaction import redacted

# Stateless, so forked children and ranks with one seed never draw the same ids.
_private_random = random.SystemRandom()
_EXPORT_LOGGERS = (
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
                patches.SDK_RANDOM.replace(module, "random", _private_random)
            if namespace.get("randrange") is random.randrange:
                patches.SDK_RANDOM.replace(module, "randrange", _private_random.randrange)


class _ExportErrors(logging.Filter):
    """The exporters log every retry of every signal. One line says as much."""

    latest = float("-inf")
    default_endpoint = False  # what fails is the SDK's default, which the user never asked for

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        self.latest = time.monotonic()
        error = record.exc_info[1] if record.exc_info else None
        cause = " ".join(redacted(f"{record.getMessage()} {error or ''}").split())[:300]
        self.default_endpoint = self.default_endpoint or ("localhost" in cause and not endpoint_named(os.environ))
        if logging.getLogger(record.name).isEnabledFor(logging.DEBUG):
            return True
        if self.default_endpoint:
            warn_once("no collector answers on localhost; set OTEL_EXPORTER_OTLP_ENDPOINT to export", "export")
        else:
            warn_once(f"export is failing, and further failures will not be shown: {cause}", "export")
        return False


_errors = _ExportErrors()


def condense_export_errors() -> None:
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_EXPORT_LOGGERS) and _errors not in (logger := logging.getLogger(name)).filters:
            logger.addFilter(_errors)
            patches.SDK_LOGGERS.on_undo(functools.partial(logger.removeFilter, _errors))


def export_is_failing() -> bool:
    return time.monotonic() - _errors.latest < _RECENT_SECONDS


def there_is_no_collector() -> bool:
    return _errors.default_endpoint and export_is_failing()
