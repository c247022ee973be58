"""Checks of why a run is slow, or runs out of memory, and what each remedy is worth."""
