"""The hooks into dmlcloud."""
