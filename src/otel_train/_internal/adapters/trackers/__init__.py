"""The hooks into experiment trackers."""
