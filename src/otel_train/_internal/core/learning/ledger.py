"""The mistakes that stand, and which checks have had something to look at."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from otel_train._internal.schema.mistakes import KINDS, Cause


class Mistake(NamedTuple):
    cause: Cause
    step: int  # at which it began, or was first seen
    evidence: str
    location: str | None


class SoFar(NamedTuple):
    """The run, up to its latest finished step."""

    step: int
    time: float
    steps: int  # since it began
    state: str

    @property
    def is_over(self) -> bool:
        return self.state != "running"

    @property
    def has_completed(self) -> bool:
        return self.state == "completed"


class Ledger:
    def __init__(self) -> None:
        self.skipped: Collection[str] = ()
        self.standing: dict[Cause, Mistake] = {}
        self.unsent: list[Mistake] = []
        self._checked: set[str] = set()
        self._announced: set[Cause] = set()

    def add(self, cause: Cause, step: int, evidence: str, location: str | None) -> None:
        """Again, to bring its evidence up to date. Each cause is announced once in a run."""
        if cause.kind not in self.skipped:
            self.standing[cause] = Mistake(cause, step, evidence, location)
            if cause not in self._announced:
                self._announced.add(cause)
                self.unsent.append(self.standing[cause])

    def withdraw(self, cause: Cause) -> None:
        self.standing.pop(cause, None)

    def has_checked(self, kind: str) -> None:
        self._checked.add(kind)

    def checked(self) -> list[str]:
        return [kind for kind in KINDS if kind in self._checked and kind not in self.skipped]
