"""Writes a rank's record. `records` reads it."""
