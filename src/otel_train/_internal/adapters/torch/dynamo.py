"""Keeps `torch.compile` and our hooks out of each other's way, without importing it.

Dynamo meets our code in two ways. It may trace into a wrapper: there `is_tracing()` is true, and the wrapper
only calls the original. Or a wrapper may run between two compiled regions, where Dynamo would compile each new
frame: the decorators here mark those frames as not its business.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from otel_train._internal.compat.wrappers import skipped_by_warnings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame

is_tracing = torch.compiler.is_dynamo_compiling


def transparent(wrapper: _Function) -> _Function:
    """This frame is never compiled; what it calls is, as without us."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(wrapper.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        _frames.skip_code(wrapper.__code__)
    return wrapper


def hidden(function: _Function) -> _Function:
    """Neither this frame nor anything that it calls is compiled."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(action.SKIP, action.SKIP))
        return function

    @transparent
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        previous = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(previous)

    return cast(_Function, unwatched)


def private(function: _Function) -> _Function:
    """`hidden`; and what it asks of tensors does not run the `__torch_function__` of a mode or a subclass."""

    @functools.wraps(function)
    def unseen(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return cast(_Function, hidden(unseen))


def untraced(function: _Function) -> _Function:
    """A twin of the function that Dynamo breaks the graph to call, and compiles nothing of."""
    twin = skipped_by_warnings(lambda *args, **kwargs: function(*args, **kwargs))
    return cast(_Function, torch._compile._disable_dynamo(twin))


def may_break_graph() -> bool:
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
    """Whether the caller is inside a compiled function. Not from a `hidden` one, where it never is."""
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback is not None
