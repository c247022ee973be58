"""Reads the options, loop variables and progress bars from which `core.plan` works out a run's length."""
