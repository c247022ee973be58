"""Exceptions in PyTorch's wrappers: the script's own pass as they would without us, and one is ours."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace, TracebackType
from typing import Any

import torch

from otel_train import failures
from otel_train.core.later import Reading
from otel_train.instrumentation.torch import dynamo
from otel_train.session import session


@dynamo.transparent
def passing(error: BaseException) -> None:
    if not dynamo.is_tracing():
        _passing(error)


_passing = dynamo.hidden(failures.passing)


@dynamo.hidden
def passing_module(error: BaseException) -> None:
    """Our `Module.__call__` stands in for PyTorch's, whose line the traceback would have had."""
    ours = error.__traceback__
    if ours is not None and (inner := ours.tb_next) is not None and inner.tb_frame.f_code.co_name == "_call_impl":
        stock = _stock_entry()
        ours.tb_next = TracebackType(inner, stock.tb_frame, stock.tb_lasti, stock.tb_lineno)
    failures.passing(error)


@dynamo.hidden
def stop_if_nonfinite(latest: Reading | None) -> None:
    session.stop_if_nonfinite(latest)


@functools.cache
def _stock_entry() -> TracebackType:
    # In a generator, whose frame does not keep its callers' frames, and so their tensors, alive.
    def failed_call() -> Iterator[Any]:
        module: Any = SimpleNamespace(_compiled_call_impl=None, _call_impl=None)
        try:
            torch.nn.Module._wrapped_call_impl(module)
        except TypeError as error:
            entry = error.__traceback__ and error.__traceback__.tb_next
        yield entry

    (entry,) = failed_call()
    assert isinstance(entry, TracebackType)
    return entry
