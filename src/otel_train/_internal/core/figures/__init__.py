"""Rates, times and curves, worked out from finished steps. `snapshot.py` gathers them for the sinks."""
