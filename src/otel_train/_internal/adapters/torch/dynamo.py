"""Keeps `torch.compile` from compiling our hooks, without importing Dynamo.

Dynamo meets our code in two ways. It may trace into a wrapper: there `is_tracing()` is true, and the wrapper
only calls the original. Or a wrapper may run between two compiled regions, where Dynamo would compile each new
frame: the decorators here tell it to skip those frames.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from otel_train._internal.compat.wrappers import skipped_by_warnings
from otel_train._internal.schema import features

_Function = TypeVar("_Function", bound=Callable[..., Any])

# If not, the decorators skip nothing, and `Hooks` removes every hook when the script calls `torch.compile`.
CAN_SKIP_FRAMES = features.missing_name(features.COMPILED_SCRIPTS) is None
_frames: Any = torch._C._dynamo.eval_frame if CAN_SKIP_FRAMES else None
_HAS_STRATEGIES = all(hasattr(_frames, name) for name in ("set_code_exec_strategy", "_FrameExecStrategy"))
no_torch_function = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)

is_tracing = torch.compiler.is_dynamo_compiling


def transparent(wrapper: _Function) -> _Function:
    """This frame is never compiled. What it calls is compiled as it would be without us."""
    if _HAS_STRATEGIES:
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(wrapper.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    elif CAN_SKIP_FRAMES:
        _frames.skip_code(wrapper.__code__)
    return wrapper


def hidden(function: _Function) -> _Function:
    """Neither this frame nor anything that it calls is compiled."""
    if _HAS_STRATEGIES:
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(action.SKIP, action.SKIP))
    if _HAS_STRATEGIES or not CAN_SKIP_FRAMES:
        return function

    @transparent
    @functools.wraps(function)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        previous = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(previous)

    return cast(_Function, uncompiled)


def private(function: _Function) -> _Function:
    """As `hidden`. Also, its use of tensors does not run the `__torch_function__` of a mode or a subclass."""

    @functools.wraps(function)
    def unseen(*args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            return function(*args, **kwargs)

    return cast(_Function, hidden(unseen))


def untraced(function: _Function) -> _Function:
    """A version of the function for use while tracing: Dynamo breaks the graph, and calls it uncompiled."""
    twin = skipped_by_warnings(lambda *args, **kwargs: function(*args, **kwargs))
    return cast(_Function, torch._compile._disable_dynamo(twin)) if CAN_SKIP_FRAMES else function


def may_break_graph() -> bool:
    """False where a graph break is an error, as with `fullgraph=True` or `torch.export`."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        strict = getattr(sys.modules["torch._dynamo.utils"], "_get_error_on_graph_break", bool)()
        return not (tracer.one_graph or tracer.export or strict)
    except Exception:
        return False


# Dynamo calls it for real while it traces, and keeps the result as a constant.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


@transparent
def is_on() -> bool:
    """Whether the caller is inside a compiled function. Always False when called from a `hidden` function."""
    if not CAN_SKIP_FRAMES:
        return False
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback is not None
