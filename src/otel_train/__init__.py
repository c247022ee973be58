"""OpenTelemetry instrumentation for model training.

The names below and those that each package in `otel_train.instrumentation` exports are the whole public API.
"""

from otel_train.api.runs import finish, init
from otel_train.api.scopes import checkpoint, epoch, evaluation
from otel_train.api.steps import step, step_begin, step_end, step_iterator, traced_step
from otel_train.api.transformer_flops import TransformerFlops
from otel_train.api.values import log
from otel_train.session import NonFiniteError
from otel_train.version import __version__

__all__ = [
    "NonFiniteError",
    "TransformerFlops",
    "__version__",
    "checkpoint",
    "epoch",
    "evaluation",
    "finish",
    "init",
    "log",
    "step",
    "step_begin",
    "step_end",
    "step_iterator",
    "traced_step",
]
