"""GPU statistics and peak speeds."""
