"""`python -m otel_train` is the `otel-train` command."""

import sys

from otel_train._internal.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
