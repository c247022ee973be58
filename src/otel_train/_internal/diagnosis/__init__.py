"""Turns the records of a run's ranks into findings."""
