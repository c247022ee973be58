"""The `otel-train` command: `report`, `list`, `compare`, `replay` and `doctor`. Start at `main.py`."""
