"""The explicit API. It imports no framework, and raises only for a wrong argument or `on_nonfinite="raise"`."""

from otel_train._internal.api.runs import finish, init
from otel_train._internal.api.scopes import checkpoint, epoch, evaluation
from otel_train._internal.api.steps import step, step_begin, step_end, step_iterator, traced_step
from otel_train._internal.api.transformer_flops import TransformerFlops
from otel_train._internal.api.values import log
from otel_train._internal.hooks.scopes import rollout
from otel_train._internal.runtime import NonFiniteError

__all__ = [
    "NonFiniteError",
    "TransformerFlops",
    "checkpoint",
    "epoch",
    "evaluation",
    "finish",
    "init",
    "log",
    "rollout",
    "step",
    "step_begin",
    "step_end",
    "step_iterator",
    "traced_step",
]
