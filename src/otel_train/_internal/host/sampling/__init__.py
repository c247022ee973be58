"""Samples the training thread's stack from another thread. It uses no signal and no tracing."""
