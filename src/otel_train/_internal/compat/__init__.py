"""Every change to the interpreter and the OpenTelemetry SDK, which `patches.py` lists, and our callbacks in Python."""
