"""Samples the training thread's stack from another thread. It uses no signal, no tracing and no change of the GIL."""
