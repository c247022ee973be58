"""Which checkpoints a run can resume from, for a live run and for its record alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class Save(Protocol):
    path: str | None
    error: str | None


_Save = TypeVar("_Save", bound=Save)


def good_saves(saves: Iterable[_Save], has_bad_weights: Callable[[_Save], bool]) -> list[_Save]:
    """Oldest first, as given. A save that failed or has bad weights also destroys the earlier ones at its path."""
    good: list[_Save] = []
    for save in saves:
        if not (save.error or has_bad_weights(save)):
            good.append(save)
        elif save.path:
            good = [each for each in good if each.path != save.path]
    return good
