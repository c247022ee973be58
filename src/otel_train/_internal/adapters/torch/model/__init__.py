"""Calls of a model: their time, samples and tokens. No hook is put on the model itself."""
