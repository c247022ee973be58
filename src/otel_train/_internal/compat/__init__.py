"""Every change to the interpreter, the OpenTelemetry SDK and gRPC. `patches.py` lists them."""
