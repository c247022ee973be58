"""One trace, with its steps and micro-steps labelled. For the training thread only."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from otel_train._internal.profiling import reading
from otel_train._internal.profiling.schedule import MICRO_STEP_PHASES

_MAX_READ_BYTES = 50_000_000
_START_FUNCTIONS = "_prepare_profiler", "_enable_profiler"  # every kind of profiler starts by one of these


def another_profiler_is_on() -> bool:
    """PyTorch allows one profiler at a time. One that is warming up does not show as enabled, so look for it."""
    return torch._C._autograd._profiler_enabled() or any(
        type(each) is autograd_profiler.profile and getattr(each, "entered", False) and each.kineto_results is None
        for each in gc.get_objects()
    )


class Capture:
    def __init__(self, end_early: Callable[[], None]) -> None:
        """`end_early` must end this capture. It is called just before the script starts a profiler of its own."""
        self.thread = threading.get_ident()
        self._step: Any = None
        self._micro_step: Any = None
        self._micro_steps = 0
        self._in_backward = False
        kinds = torch.profiler.ProfilerActivity
        # Asking for a device that the script has not used would start it.
        used = [name for name in ("cuda", "xpu") if getattr(torch, name).is_initialized()]
        self._profiler = torch.profiler.profile(
            activities=[kinds.CPU, *(getattr(kinds, name.upper()) for name in used)]
        )
        self._profiler.start()
        self._originals = {name: getattr(autograd_profiler, name) for name in _START_FUNCTIONS}
        for name, original in self._originals.items():
            setattr(autograd_profiler, name, functools.partial(_after, end_early, original))

    def begin_step(self, number: int) -> None:
        self._end_labels()
        self._step, self._micro_steps = _label(f"{reading.STEP_LABEL}{number}"), 0

    def phase(self, name: str) -> None:
        """A micro-step runs from its batch or its model call to the end of its backward pass."""
        if name in MICRO_STEP_PHASES and self._micro_step is None:
            self._micro_steps += 1
            self._micro_step = _label(f"{reading.MICRO_STEP_LABEL}{self._micro_steps}")
        elif name == "other" and self._in_backward:
            self._end_micro_step()
        self._in_backward = name == "backward"

    def end(self) -> None:
        for name, original in self._originals.items():
            setattr(autograd_profiler, name, original)
        try:
            self._end_labels()
        finally:
            self._profiler.stop()

    def save(self, path: Path) -> None:
        path.touch()  # PyTorch only logs why it can't write
        self._profiler.export_chrome_trace(str(path))
        if not path.exists() or not path.stat().st_size:
            path.unlink(missing_ok=True)
            raise OSError(0, "PyTorch wrote no trace")

    def read(self, saved: Path) -> reading.Reading | None:
        """The training waits while PyTorch makes its tables, so a large trace is left unread."""
        return reading.read(self._profiler.events()) if saved.stat().st_size <= _MAX_READ_BYTES else None

    def _end_micro_step(self) -> None:
        label, self._micro_step = self._micro_step, None
        if label is not None:
            label.__exit__(None, None, None)

    def _end_labels(self) -> None:
        self._end_micro_step()
        label, self._step = self._step, None
        if label is not None:
            label.__exit__(None, None, None)


def _label(name: str) -> Any:
    label = torch.profiler.record_function(name)
    label.__enter__()
    return label


def _after(first: Callable[[], None], then: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first()
    return then(*args, **kwargs)
