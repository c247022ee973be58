"""The hooks into JAX."""
