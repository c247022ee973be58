"""Every change to the interpreter and the OpenTelemetry SDK. `patches.py` lists them."""
