"""Reads one-element PyTorch tensors.

On an accelerator the value is copied to the host behind the work already queued, with an event after it.
Only the training thread asks about those events: a query from another thread would break a graph capture.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from otel_train._internal.core.pending import UNKNOWN, Numbers, Pending, Value, value_of
from otel_train._internal.readers import latest_device
from otel_train._internal.schema import features

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
READABLE_DEVICES = ("cpu", "cuda", "xpu", "mps")  # on a lazy device such as XLA, any read runs the graph
_MAX_IN_FLIGHT = 8192
_MAX_KEPT_BYTES = 4096  # of the storage of a number that a graph computes, which may be a view

_CAN_READ, _CAN_READ_SUBCLASSES = map(features.is_available, (features.TENSOR_VALUES, features.SUBCLASS_VALUES))
# If we can't tell, a mode is taken to be on. That sends every read down the slow path, which checks `_CAN_READ`.
function_mode_is_on = torch._C._is_torch_function_mode_enabled if _CAN_READ else lambda: True
dispatch_modes = torch._C._len_torch_dispatch_stack if _CAN_READ else lambda: 0


class Awaited(Protocol):
    event: Any

    def arrive(self) -> None: ...


class _Copied(Pending):
    def __init__(self, event: Any, copy: torch.Tensor) -> None:
        self.event, self._copy = event, copy

    def arrive(self) -> None:
        self.value, self.ready = value_of(read(self._copy)), True
        del self.event, self._copy


class _Computed(Pending):
    def __init__(self, event: Any, function: Callable[..., float], copies: list[torch.Tensor]) -> None:
        self.event, self._function, self._copies = event, function, copies

    def arrive(self) -> None:
        with unseen_by_modes():
            self.value, self.ready = self._function(*self._copies), True
        del self.event, self._copies


class _CopiedNumbers(Numbers):
    event: Any
    copy: torch.Tensor

    def arrive(self) -> None:
        with unseen_by_modes():
            self.values, self.ready = self.copy.tolist(), True
        del self.event, self.copy


class Captured(Pending):
    """A number that a CUDA graph computes. Holding its memory keeps the graph's later kernels from reusing it."""

    ready = True

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self._version = tensor._version

    def drop_if_overwritten(self) -> None:
        if self.tensor is not None and self.tensor._version != self._version:
            self.tensor = None


class _Capture(threading.local):
    kept: list[Captured] | None = None  # None unless this thread's capture is being followed


capture = _Capture()
# These belong to the process, not to a run: a run may end on another thread, which must not free an event.
in_flight: deque[Awaited] = deque()
_collecting = threading.Lock()  # another thread must not take the first value between the query and the pop
_inherited: list[Awaited] = []


def _after_fork() -> None:
    """CUDA can't be used in a forked child, not even to free the parent's events."""
    _inherited.extend(in_flight)
    in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def is_readable(tensor: Any) -> bool:
    """FSDP frees the memory of a gathered weight, and to read it then would crash."""
    if not is_plain(tensor) or not (tensor.is_cpu or tensor.device.type in READABLE_DEVICES):
        return False
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


def is_backed_up() -> bool:
    return len(in_flight) >= _MAX_IN_FLIGHT


def read(tensor: torch.Tensor) -> Value | None:
    """None if it is not one real number; UNKNOWN if it is, but can't be read without harm."""
    if function_mode_is_on() or dispatch_modes():
        with unseen_by_modes():
            return _read(tensor) if _CAN_READ else UNKNOWN
    return _read(tensor)


@contextlib.contextmanager
def unseen_by_modes() -> Iterator[None]:
    """Keeps our own operators from running the script's `__torch_function__` and `__torch_dispatch__`."""
    functions = torch._C.DisableTorchFunction() if _CAN_READ else contextlib.nullcontext()
    dispatches = torch.utils._python_dispatch._disable_current_modes() if dispatch_modes() else contextlib.nullcontext()
    with functions, dispatches:
        yield


def _read(tensor: torch.Tensor) -> Value | None:
    if type(tensor) not in PLAIN_TYPES:
        return _read_subclass(tensor)
    if tensor.is_cpu:
        try:
            return float(tensor.item())
        except (RuntimeError, TypeError):
            return None
    if tensor.numel() != 1 or tensor.is_complex():
        return None
    if capturing():
        if capture.kept is None or tensor.is_inference() or tensor.untyped_storage().nbytes() > _MAX_KEPT_BYTES:
            return UNKNOWN
        capture.kept.append(Captured(tensor))
        return capture.kept[-1]
    collect()
    copy = None if is_backed_up() else start_copy(tensor.detach())
    if copy is None:
        return UNKNOWN
    in_flight.append(value := _Copied(*copy))
    return value


def read_again(captured: Pending) -> Value:
    """After a replay. The copy is queued ahead of the next one."""
    value = read(captured.tensor) if isinstance(captured, Captured) and captured.tensor is not None else None
    return UNKNOWN if value is None else value


def computed(function: Callable[..., float], *tensors: torch.Tensor) -> Value:
    """The function's result on the host. From an accelerator that takes one copy each, and no kernel."""
    if capturing() or not _CAN_READ or not all(map(is_plain, tensors)):
        return UNKNOWN
    with unseen_by_modes():
        if all(each.is_cpu for each in tensors):
            return function(*tensors)
        collect()
        if is_backed_up() or len({each.device for each in tensors}) > 1:
            return UNKNOWN
        copies = [copy for each in tensors if (copy := start_copy(each)) is not None]
    if not copies:
        return UNKNOWN
    in_flight.append(value := _Computed(copies[-1][0], function, [copy for _, copy in copies]))
    return value


def read_numbers(row: torch.Tensor) -> Numbers:
    """Of a plain tensor that nothing else will change."""
    found = _CopiedNumbers()
    copy = None if row.is_cpu or capturing() or is_backed_up() else start_copy(row)
    if copy is None:
        found.values, found.ready = row.tolist() if row.is_cpu else None, True
    else:
        found.event, found.copy = copy
        in_flight.append(found)
    return found


def start_copy(tensor: torch.Tensor) -> tuple[Any, torch.Tensor] | None:
    """Queue a copy to the host. Gives an event that tells when it is done, and the copy."""
    kind = tensor.device.type
    if kind not in READABLE_DEVICES:
        return None
    latest_device[:] = [tensor.device]
    backend = getattr(torch, kind)
    copy = tensor.to("cpu", non_blocking=True)
    event = backend.Event()
    if kind == "mps":
        event.record()
    else:
        event.record(backend.current_stream(tensor.device))
    return event, copy


def collect(timeout: float = 0.0) -> None:
    """Fill in the values whose copies are done, polling for up to `timeout` seconds."""
    if not in_flight or capturing() or not _collecting.acquire(blocking=False):
        return
    try:
        _collect(timeout)
    finally:
        _collecting.release()


def _collect(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    # A device that has failed raises here, and the script's own next call will raise.
    with contextlib.suppress(RuntimeError, IndexError):
        while in_flight:
            if in_flight[0].event.query():
                in_flight.popleft().arrive()
            elif time.monotonic() < deadline:
                time.sleep(0.001)
            else:
                return


def capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _read_subclass(tensor: Any) -> Value | None:
    if not _CAN_READ_SUBCLASSES:
        return UNKNOWN
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.numel() != 1:
            return None
        if hasattr(type(tensor), "placements"):  # a DTensor: any other placement would need a collective
            whole = all(placement.is_replicate() for placement in tensor.placements)
            return _read(tensor._local_tensor) if whole else UNKNOWN
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return UNKNOWN
        return _read(tensor.detach().as_subclass(torch.Tensor))
