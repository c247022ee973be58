"""Sends a recorded run to an OTLP endpoint. No training imports it."""
