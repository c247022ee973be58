"""The latest checkpoints, which go into the record even when it is over its size budget."""

from __future__ import annotations

from collections import deque

from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.util.rate_limit import RateLimit

_REMEMBERED = 16
_BURST, _PER_SECOND = 5, 1 / 3600


class LatestSaves:
    def __init__(self) -> None:
        self.every: deque[Checkpoint] = deque(maxlen=_REMEMBERED)
        self._unwritten: list[Checkpoint] = []
        self._good_paths: set[str | None] = set()  # from just before the loss went bad
        self._spikes, self._nonfinite = RateLimit(_BURST, _PER_SECOND), RateLimit(_BURST, _PER_SECOND)

    def add(self, save: Checkpoint, within_budget: bool) -> bool:
        """Whether to write it now. A reader must learn of one that overwrites the last good checkpoint."""
        wanted = within_budget or save.path in self._good_paths
        self._good_paths.discard(save.path)
        self.every.append(save)
        self._unwritten = [each for each in self._unwritten if each in self.every] + [save] * (not wanted)
        return wanted

    def unwritten(self) -> list[Checkpoint]:
        return self._unwritten

    def take(self) -> list[Checkpoint]:
        taken, self._unwritten = self._unwritten, []
        return taken

    def take_before_bad_loss(self, at: float, nonfinite: bool) -> list[Checkpoint]:
        if not (self._nonfinite if nonfinite else self._spikes).take(at):
            return []
        self._good_paths |= {each.path for each in self.every}
        return self.take()
