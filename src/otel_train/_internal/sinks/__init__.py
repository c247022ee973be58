"""Sends a run's records and figures out."""
