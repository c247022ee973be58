"""The hooks into Ray Train."""
