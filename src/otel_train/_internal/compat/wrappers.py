"""Makes a wrapper look like the function that it wraps, to `inspect`, `pickle` and `warnings`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import wrapt

from otel_train._internal.host import tracebacks

_Function = TypeVar("_Function", bound=Callable[..., Any])
# In counting a `stacklevel`, `warnings` and `logging` skip frames whose file name has this in it.
_SKIPPED = "importlib._bootstrap"


def skipped_by_warnings(function: _Function) -> _Function:
    """Hide the function's frame from `stacklevel`. Its odd file name still resolves to the real file."""
    folder, name = os.path.split(function.__code__.co_filename)
    function.__code__ = function.__code__.replace(co_filename=os.path.join(folder, _SKIPPED, os.pardir, name))
    return function


def stands_for(original: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """`functools.wraps`, and what that leaves out."""

    def disguise(wrapper: _Function) -> _Function:
        functools.update_wrapper(skipped_by_warnings(wrapper), original)
        if inspect.isfunction(original):
            vars(wrapper)["__signature__"] = inspect.signature(original)  # `getfullargspec` follows nothing else
        return wrapper

    return disguise


def behind_wrappers(function: Any) -> Any:
    """The function or method that a wrapper of ours stands for. Anything else comes back as it is."""
    plain = function.__func__ if inspect.ismethod(function) else function
    while inspect.isfunction(plain) and _SKIPPED in plain.__code__.co_filename and "__wrapped__" in vars(plain):
        plain = function = vars(plain)["__wrapped__"]
    return function


def home_of(function: Any) -> tuple[Any, str] | None:
    """The module or class, and the name, under which pickle finds the function."""
    with contextlib.suppress(AttributeError, KeyError):
        *classes, name = function.__qualname__.split(".")
        owner = functools.reduce(getattr, classes, sys.modules[function.__module__])
        return (owner, name) if vars(owner).get(name) is function else None
    return None


class _BuiltIn(wrapt.ObjectProxy):  # type: ignore[type-arg]
    # No `__init__` of our own: Dynamo may inspect its frame, and a proxy that is not yet set up raises at any look.
    _self_wrapper: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._self_wrapper(*args, **kwargs)
        except BaseException as error:
            tracebacks.remove_our_frames(error)
            raise

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, _: Any) -> Any:
        return self.__name__

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, _: Any) -> Any:
        return self


def built_in(original: _Function, wrapper: Callable[..., Any]) -> _Function:
    """For a function written in C, which does not become a method when it is put on a class."""
    proxy = _BuiltIn(original)
    proxy._self_wrapper = wrapper
    return cast(_Function, proxy)
