"""Captures a few steps with `torch.profiler`. Imported only where that is asked for."""
