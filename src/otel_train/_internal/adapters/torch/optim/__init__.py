"""Backward passes and updates, with the scalers, schedules and engines around them."""
