"""Spans, metrics and events through the OpenTelemetry SDK, and the Prometheus endpoint."""
