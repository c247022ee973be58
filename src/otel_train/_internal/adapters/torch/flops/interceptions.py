"""Patches of Dynamo and of activation checkpoints, in place only while some thread's operators are being watched."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.flops import operators
from otel_train._internal.compat.wrappers import skipped_by_warnings

_lock = threading.RLock()
watches: set[object] = set()
_originals: list[tuple[Any, str, Any]] = []
_watching: Any = operators.watching


def begin(watch: object) -> None:
    with _lock:
        watches.add(watch)
        if _originals:
            return
        frames = sys.modules.get(
            "torch._dynamo.eval_frame"
        )  # without it nothing is compiled, and its import takes long
        for name in "set_eval_frame", "_maybe_set_eval_frame":
            if hasattr(frames, name):
                _replace(frames, name, _pausing(getattr(frames, name)))
        _replace(CheckpointFunction, "forward", staticmethod(_checkpointing(CheckpointFunction.forward)))


def end(watch: object) -> None:
    with _lock:
        watches.discard(watch)
        while _originals and not watches:
            setattr(*_originals.pop())


def _replace(owner: Any, name: str, replacement: Any) -> None:
    _originals.append((owner, name, vars(owner)[name]))
    setattr(owner, name, replacement)


def _pausing(set_callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Dynamo recompiles when the dispatch keys change, so our key must be off while compiled code runs."""

    @dynamo.transparent
    def set_eval_frame(callback: Any) -> Any:
        watch = _watching.observer
        if watch is not None:
            if callback is not None and watch.paused_by is None:
                watch.paused_by, watch.met_compiled_code = sys._getframe(1), True
                operators.switch(False)
            elif callback is None and watch.paused_by in (None, sys._getframe(1)):
                watch.paused_by = None  # perhaps again: on the way out, Dynamo puts back the keys that it found
                operators.switch(True)
        return set_callback(callback)

    return set_eval_frame


def _checkpointing(original: Callable[..., Any]) -> Callable[..., Any]:
    """A reentrant checkpoint shows what needs gradients only when it is recomputed."""

    @dynamo.transparent
    @skipped_by_warnings
    def forward(context: Any, *args: Any) -> Any:
        if dynamo.is_tracing() or (watch := _watching.observer) is None:
            return original(context, *args)
        watch.checkpoints += 1
        try:
            result = original(context, *args)
        finally:
            watch.checkpoints -= 1
        if not watch.checkpoints:
            watch.await_recomputation(context)
        return result

    return forward
