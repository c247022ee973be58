"""The hooks into Lightning."""
