"""Where a run's spans and figures go: OpenTelemetry, a Prometheus endpoint, the record and stderr."""
