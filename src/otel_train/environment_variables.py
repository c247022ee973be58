"""Imported by `opentelemetry-instrument` alone, just before it starts the script.

It makes a flag of each name here: `--train_total_steps` and so on.
"""

from otel_train._internal.compat.launcher import pass_arguments_on as _pass_arguments_on
from otel_train._internal.schema.settings import TABLE, variable

globals().update({variable(name): variable(name) for name in TABLE})
_pass_arguments_on()
