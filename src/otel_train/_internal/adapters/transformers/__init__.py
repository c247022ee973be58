"""The hooks into Transformers and Accelerate."""
