"""Turns what the hooks observe into steps, rates and anomalies. Plain Python: no threads, and no clock of its own."""
