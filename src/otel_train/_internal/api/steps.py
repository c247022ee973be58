"""The four ways to mark a step."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, ParamSpec, SupportsFloat, TypeAlias, TypeVar, cast, overload

from otel_train._internal.api.open_step import OpenStep, innermost
from otel_train._internal.compat.wrappers import skipped_by_warnings
from otel_train._internal.core.facts import ABANDONED, DROPPED
from otel_train._internal.core.pending import Pending, Value
from otel_train._internal.hooks import failures
from otel_train._internal.host.endings import error_name
from otel_train._internal.readers import is_inside_jit, read
from otel_train._internal.runtime import runs
from otel_train._internal.schema import settings
from otel_train._internal.util.diagnostics import described, warn_once

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Item = TypeVar("_Item")
Count: TypeAlias = SupportsFloat | Callable[..., SupportsFloat] | None


@overload
def traced_step(
    function: Callable[_P, _R], /, *, samples: Count = ..., tokens: Count = ..., count: int = ...
) -> Callable[_P, _R]: ...
@overload
def traced_step(
    *, samples: Count = ..., tokens: Count = ..., count: int = ...
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def traced_step(function: Any = None, /, *, samples: Count = None, tokens: Count = None, count: int = 1) -> Any:
    """Make each call of a function, method or coroutine one step, or `count` steps that run as one.

    The loss is what it returns: a scalar, a mapping with "loss", or a tuple that holds one scalar.
    `samples` and `tokens` are numbers, or functions that take the same arguments as the step.
    """
    count = settings.checked_argument("count", count, settings.COUNT, "traced_step") or 1
    if function is None:
        return functools.partial(traced_step, samples=samples, tokens=tokens, count=count)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(traced_step(function.__func__, samples=samples, tokens=tokens, count=count))
    if not runs.enabled:
        return function
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        warn_once(f"traced_step leaves the generator {function.__name__} alone; use step() inside it")
        return function

    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        @skipped_by_warnings
        async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
            current = _begin(samples, tokens, args, kwargs)
            current.count = count
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                _end_with_error(current, error)
                raise
            current.end(_loss_in(result))
            return result

        return traced_coroutine

    # A callable object's attributes are not copied: `torch.compile` would use them to skip this wrapper.
    @functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isfunction(function) else ())
    @skipped_by_warnings
    def traced(*args: Any, **kwargs: Any) -> Any:
        current = _begin(samples, tokens, args, kwargs)
        current.count = count
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            _end_with_error(current, error)
            raise
        current.end(_loss_in(result))
        return result

    return traced


class _StepScope(AbstractContextManager[None]):
    def __init__(self, samples: Count, tokens: Count) -> None:
        self._counts = samples, tokens
        self._open: list[OpenStep] = []

    def __enter__(self) -> None:
        self._open.append(_begin(*self._counts))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self._open.pop().end()
        else:
            _end_with_error(self._open.pop(), error)


def step(*, samples: SupportsFloat | None = None, tokens: SupportsFloat | None = None) -> AbstractContextManager[None]:
    """Make a `with` block one step. Give its loss with `log(loss=...)`."""
    return _StepScope(samples, tokens)


def step_begin(*, samples: SupportsFloat | None = None, tokens: SupportsFloat | None = None) -> None:
    """Begin a step that `step_end` will end, as from a framework's callbacks."""
    previous = innermost.get()
    if previous is not None and previous.by_step_begin and not previous.ended:
        warn_once("step_begin() was called twice with no step_end() between; the first is not counted")
        previous.end(outcome=DROPPED)
    _begin(samples, tokens).by_step_begin = True


def step_end(
    *,
    loss: SupportsFloat | None = None,
    samples: SupportsFloat | None = None,
    tokens: SupportsFloat | None = None,
) -> None:
    """End the step that `step_begin` began."""
    if not runs.enabled:
        return
    current = innermost.get()
    if current is None or current.ended or not current.by_step_begin:
        warn_once("step_end() was called with no step_begin() before it, and is ignored")
        return
    if samples is not None:
        current.samples = _count("samples", samples)
    if tokens is not None:
        current.tokens = _count("tokens", tokens)
    reading = None if loss is None else read(loss)
    if reading is None and loss is not None:
        warn_once(f"step_end() skips a loss that is not one number: it is a {type(loss).__name__}", "step_end loss")
    current.end(reading)


class _StepIterable(Generic[_Item]):
    def __init__(self, iterable: Iterable[_Item], samples: Count, tokens: Count) -> None:
        self._iterable = iterable
        self._counts = samples, tokens
        self._by_next: Iterator[_Item] | None = None

    def __iter__(self) -> Iterator[_Item]:
        # Only the loop holds this generator, so a `break` closes it at once, which ends the open step.
        return self._by_next or self._steps()

    @skipped_by_warnings
    def _steps(self) -> Iterator[_Item]:
        waited_from = perf_counter()
        for item in self._iterable:
            current = _begin(*self._counts, (item,), waited=perf_counter() - waited_from)
            try:
                yield item
            except BaseException:  # the loop was left, and this generator is being closed
                current.end(outcome=ABANDONED)
                raise
            current.end()
            waited_from = perf_counter()

    def __next__(self) -> _Item:
        if self._by_next is None:
            self._by_next = self._steps()
        return next(self._by_next)


class _SizedStepIterable(_StepIterable[_Item]):
    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))


def step_iterator(iterable: Iterable[_Item], *, samples: Count = None, tokens: Count = None) -> Iterator[_Item]:
    """Make each pass of a `for` loop one step, and the wait for its item data time.

    `samples` and `tokens` are numbers, or functions of the item. The result keeps the iterable's length.
    """
    kind = _SizedStepIterable if isinstance(iterable, Sized) else _StepIterable
    return kind(iterable, samples, tokens)


def _begin(
    samples: Count,
    tokens: Count,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    waited: float = 0.0,
) -> OpenStep:
    current = OpenStep()
    if not runs.enabled:
        current.ended = True
        return current
    if "jax" in sys.modules and is_inside_jit():
        warn_once(
            "a step marked inside jax.jit would be seen only once, and is ignored; put @traced_step above @jax.jit"
        )
        current.ended = True
        return current
    if samples is not None:
        current.samples = _count("samples", samples, args, kwargs)
    if tokens is not None:
        current.tokens = _count("tokens", tokens, args, kwargs)
    current.begin(waited)
    return current


def _count(name: str, given: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Value | None:
    if callable(given):
        try:
            given = given(*args, **(kwargs or {}))
        except Exception as error:
            warn_once(f"the function given for {name} raised {described(error)}", name)
            return None
    reading = read(given)
    if isinstance(reading, Pending) or (reading is not None and 0 <= reading < 2**53):
        return reading
    shown = f"a {type(given).__name__}" if reading is None else reading
    warn_once(f"{name} must be one number from 0, and is skipped: it is {shown}", name)
    return None


def _end_with_error(current: OpenStep, error: BaseException) -> None:
    failures.passing(error)
    current.end(outcome=ABANDONED if isinstance(error, GeneratorExit) else error_name(error) or ABANDONED)


def _loss_in(result: Any) -> Value | None:
    if result is None or type(result) is float:
        return result
    try:
        if isinstance(result, Mapping):
            return read(result.get("loss"))
        if isinstance(result, tuple | list) and not hasattr(result, "loss"):
            scalars = [item for item in result if _could_be_loss(item)]
            return read(scalars[0]) if len(scalars) == 1 else None
        reading = None if isinstance(result, bool) else read(result)
        return read(getattr(result, "loss", None)) if reading is None else reading
    except Exception:  # the script's own container raised when it was read
        return None


def _could_be_loss(value: Any) -> bool:
    """One real number, and not a count or a flag."""
    if isinstance(value, float):
        return True
    shape = getattr(value, "shape", None)
    return shape is not None and math.prod(shape) == 1 and "float" in str(getattr(value, "dtype", ""))
