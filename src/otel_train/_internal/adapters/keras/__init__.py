"""The hooks into Keras."""
