"""Checks of whether a run learns as it should, and of why not."""
