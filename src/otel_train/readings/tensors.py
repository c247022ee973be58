"""Reads one-element PyTorch tensors.

On an accelerator the value is copied to the host behind the work already queued, with an event after it.
Only the training thread asks about those events: a query from another thread would break a graph capture.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from typing import Any

import torch

from otel_train.core.later import UNKNOWN, Later, Reading

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
READABLE_DEVICES = ("cpu", "cuda", "xpu", "mps")  # on a lazy device such as XLA, any read runs the graph
_MAX_IN_FLIGHT = 8192

in_flight: deque[tuple[Any, torch.Tensor, Later]] = deque()


def read(tensor: torch.Tensor) -> Reading | None:
    """None if it is not one real number; UNKNOWN if it is, but can't be read without harm."""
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
        return UNKNOWN
    collect()
    copy = start_copy(tensor.detach()) if len(in_flight) < _MAX_IN_FLIGHT else None
    if copy is None:
        return UNKNOWN
    reading = Later()
    in_flight.append((*copy, reading))
    return reading


def start_copy(tensor: torch.Tensor) -> tuple[Any, torch.Tensor] | None:
    """Queue a copy to the host. Gives an event that tells when it is done, and the copy."""
    kind = tensor.device.type
    if kind not in READABLE_DEVICES:
        return None
    backend = getattr(torch, kind)
    copy = tensor.to("cpu", non_blocking=True)
    event = backend.Event()
    if kind == "mps":
        event.record()
    else:
        event.record(backend.current_stream(tensor.device))
    return event, copy


def collect(timeout: float = 0.0) -> None:
    """Fill in the readings whose copies are done, looking again for up to `timeout` seconds."""
    if not in_flight or capturing():
        return
    deadline = time.monotonic() + timeout
    # A device that has failed raises here, and the script will hear of it from its own next call.
    with contextlib.suppress(RuntimeError, IndexError):
        while in_flight:
            if in_flight[0][0].query():
                _, copy, reading = in_flight.popleft()
                reading.value = float(copy.item())
                reading.ready = True
            elif time.monotonic() < deadline:
                time.sleep(0.001)
            else:
                return


def capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _read_subclass(tensor: Any) -> Reading | None:
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.numel() != 1:
            return None
        if hasattr(tensor, "placements"):  # a DTensor: any other placement would need a collective
            whole = all(placement.is_replicate() for placement in tensor.placements)
            return read(tensor._local_tensor) if whole else UNKNOWN
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return UNKNOWN
        return read(tensor.detach().as_subclass(torch.Tensor))
