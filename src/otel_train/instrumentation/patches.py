"""Changes to a framework, grouped so that one faulty probe can be undone alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_train.diagnostics import fault


class Probe:
    """A wrapper can outlive its probe, in a `from x import y`, so each checks `on` as well."""

    name: str

    def __init__(self) -> None:
        self.on = True
        self._undo: list[Callable[[], None]] = []

    def install(self) -> None:
        raise NotImplementedError

    def replace(self, owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wrapper)

        def undo() -> None:
            # If someone has wrapped ours since, theirs stays, and ours passes calls through.
            if getattr(owner, name, None) is wrapper:
                setattr(owner, name, original)

        self._undo.append(undo)

    def remove(self) -> None:
        self.on = False
        while self._undo:
            self._undo.pop()()

    def fail(self, error: Exception) -> None:
        """Left in place, since the framework may be iterating over its hooks."""
        self.on = False
        fault(self.name, error)
