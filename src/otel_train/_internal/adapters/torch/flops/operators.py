"""Lets one thread watch chosen PyTorch operators for the length of a call.

A dispatch mode would be the usual way, but it changes results: with one active, `matmul`, `cross_entropy`,
`svdvals` and others take other code paths. So the chosen operators get a kernel under a dispatch key that
PyTorch leaves spare. Every other operator falls through that key, and it is off outside a watched call.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from time import thread_time
from typing import Any, Protocol

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.flops.formulas import ATTENTION
from otel_train._internal.readers.tensors import unseen_by_modes
from otel_train._internal.schema import features

_KEY_NAME = "TESTING_ONLY_GenericMode"
_DETOUR_SECONDS = 15e-6  # the cost of entering and leaving a Python kernel, which we can't time from inside
_dispatcher: Any = torch._C
# PyTorch's dispatcher belongs to the process, so the kernels are registered once and serve every run.
_keys: list[Any] = []
_libraries: list[Any] = []  # kernels last as long as these
# The number of this thread's next autograd node. Where it is missing, nothing is counted.
next_node: Callable[[], int] = getattr(getattr(torch._C, "_autograd", None), "_get_sequence_nr", int)


class Observer(Protocol):
    seconds: float  # that watching has cost

    def observe(self, name: str, args: tuple[Any, ...], result: Any, first_node: int) -> None: ...


class _Watching(threading.local):
    observer: Observer | None = None


watching = _Watching()


@functools.cache
def prepare(chosen: Callable[[str], bool]) -> bool:
    """Register the kernels, once. False if a private name or the key is missing, or someone else is using it."""
    if not features.is_available(features.FLOPS):
        return False
    try:
        key = _dispatcher._dispatch_key_parse(_KEY_NAME)
    except RuntimeError:
        return False
    if _dispatcher._dispatch_has_backend_fallback(key):
        return False
    _keys.append(key)
    everything = _dispatcher._dispatch_library("IMPL", "_", _KEY_NAME)
    everything.fallback_fallthrough()
    libraries = {name: torch.library.Library(name, "IMPL", _KEY_NAME) for name in ("aten", "torch_attn")}
    _libraries.extend([everything, *libraries.values()])
    # Higher-order operators are dispatched in Python, from tables of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(key)
    for full_name in _dispatcher._dispatch_get_all_op_names():
        library, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        # A composite operator is seen through its parts. Attention's parts would not show its mask.
        if library in libraries and chosen(name) and (name == ATTENTION or not _is_composite(full_name)):
            operator = getattr(getattr(getattr(torch.ops, library), name), overload or "default")
            libraries[library].impl(overloaded, functools.partial(_kernel, name, operator), with_keyset=True)
    switch(False)  # so that any failure of the switch shows here, and not in the middle of a call
    return True


@dynamo.transparent
def switch(on: bool) -> None:
    _dispatcher._dispatch_tls_set_dispatch_key_included(_keys[0], on)


@contextlib.contextmanager
def unseen_by_the_script() -> Iterator[None]:
    """For operators of our own. An activation checkpoint that met them would expect them again in its second run."""
    with unseen_by_modes(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        yield


def _is_composite(full_name: str) -> bool:
    return bool(_dispatcher._dispatch_has_kernel_for_dispatch_key(full_name, "CompositeImplicitAutograd"))


@dynamo.hidden
def _kernel(name: str, operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _dispatcher._ExcludeDispatchKeyGuard(_dispatcher.DispatchKeySet(_keys[0])):
        first_node = next_node()
        # A profiler would record a second call, but no redispatch. That can't take a number for a tensor, though.
        if _dispatcher._autograd._profiler_enabled() and not _has_number_for_tensor(operator, args):
            result = operator.redispatch(keys.remove(_keys[0]), *args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        if (observer := watching.observer) is not None:
            began = thread_time()
            observer.observe(name, args, result, first_node)
            observer.seconds += thread_time() - began + _DETOUR_SECONDS
    return result


def _has_number_for_tensor(operator: Any, args: tuple[Any, ...]) -> bool:
    declared = zip(operator._schema.arguments, args, strict=False)
    return any("Tensor" in str(each.type) and isinstance(value, int | float | complex) for each, value in declared)
