"""The time that `torch.compile` takes, and its reasons for compiling a function again."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.optim.registry import BackwardPass
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted

_REASONS = "get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason"
_MAX_REASON = 200
_KEYS = r"\b[LG]\['\w+'\]|^tensor '[\w.\[\]']+'"  # these name the variable
_TEXT = r"""b?'(?:[^'\\]|\\.)*'?|b?"(?:[^"\\]|\\.)*"?"""


class CompilationProbe(Probe):
    """Dynamo's own list of callbacks is emptied by `torch.compiler.reset`, so the methods that run it are wrapped."""

    name = "timing compilation"

    def __init__(self, backward: BackwardPass) -> None:
        super().__init__()
        self._backward = backward
        self._began: float | None = None

    def install(self) -> None:
        runs.from_hooks.times_compilation = True  # there is nothing to wrap until the script imports Dynamo

    def watch(self, frames: ModuleType) -> None:
        if not features.is_available(features.COMPILATION):
            runs.from_hooks.times_compilation = False
            return
        handler = sys.modules["torch._dynamo.callback"].CompilationCallbackHandler
        self._follow(handler, "run_start_callbacks", self._started)
        self._follow(handler, "run_end_callbacks", self._ended)
        self._follow(frames, next(name for name in _REASONS if hasattr(frames, name)), self._recompiling)

    def _follow(self, owner: Any, name: str, then: Callable[[ThreadState, Any], None]) -> None:
        original = getattr(owner, name)

        @dynamo.transparent
        @stands_for(original)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._tell(then, result)
            return result

        self.replace(owner, name, followed)

    @dynamo.hidden
    def _tell(self, then: Callable[[Any, Any], None], result: Any) -> None:
        try:
            # On a GPU, a backward pass is compiled on autograd's own thread.
            if self.on:
                then(local.thread.runs.training_thread if self._backward.running else local.thread, result)
        except Exception as error:
            self.fail(error)

    def _started(self, *_: Any) -> None:
        self._began = self._began or perf_counter()

    def _ended(self, thread: ThreadState, _: Any) -> None:
        began, self._began = self._began, None
        if began is not None:
            thread.emit.compilation(began, perf_counter(), thread.phase())

    def _recompiling(self, thread: ThreadState, reasons: Any) -> None:
        thread.emit.recompiled(shown_reason(str(reasons[0])) if reasons else "the compiler gave no reason")


def shown_reason(reason: str) -> str:
    """A guard may hold a text that the function was given, and is followed by a line of the source."""
    guard = re.sub(r"^\d+/\d+: ", "", reason[: 10 * _MAX_REASON]).partition("\n")[0]
    guard = re.sub(f"({_KEYS})|{_TEXT}", lambda found: found[1] or "'...'", guard).partition("  #")[0]
    return printable(redacted(guard.strip()), _MAX_REASON)
