"""OpenTelemetry instrumentation for model training.

The public API is the names below, `otel_train.adapter`, and what each package in `otel_train.instrumentation` exports.
"""

import sys as _sys
import typing as _typing

from otel_train._internal.version import __version__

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
    "rollout",
    "step",
    "step_begin",
    "step_end",
    "step_iterator",
    "traced_step",
]

# It is on the path of the script that `opentelemetry-instrument` starts, and imported by that command itself.
_INSTRUMENTED = any(str(each).endswith("auto_instrumentation") for each in _sys.path) or (
    "opentelemetry.instrumentation.auto_instrumentation" in _sys.modules
)

if _typing.TYPE_CHECKING or not _INSTRUMENTED:
    from otel_train._internal.api import (
        NonFiniteError,
        TransformerFlops,
        checkpoint,
        epoch,
        evaluation,
        finish,
        init,
        log,
        rollout,
        step,
        step_begin,
        step_end,
        step_iterator,
        traced_step,
    )
else:
    # `opentelemetry-instrument` imports us in every process, and few of them use the API.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from otel_train._internal import api

        globals().update({each: getattr(api, each) for each in api.__all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
