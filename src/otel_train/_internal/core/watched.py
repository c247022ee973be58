"""Which logged values the setting `watch` names."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from otel_train._internal.core.scalars import MAX_NAMES

_MAX_WORDS = 5


class WatchedNames:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._unmatched = {at for at, pattern in enumerate(patterns) if pattern != "loss"}  # that is always watched
        self.seen: dict[str, bool] = {}

    def include(self, name: str) -> bool:
        if not self._patterns or (known := self.seen.get(name)) is False:
            return False
        known = known or self._match(name)
        if len(self.seen) < MAX_NAMES:
            self.seen[name] = known
        return known

    def unmatched(self) -> list[str]:
        return [self._patterns[at] for at in sorted(self._unmatched)]

    def _match(self, name: str) -> bool:
        """Spaces separate names in the setting, so adjacent words are also tried as one name, such as `train loss`."""
        found = False
        for start in range(len(self._patterns)):
            for end in range(start + 1, min(start + _MAX_WORDS, len(self._patterns)) + 1):
                if name == (pattern := " ".join(self._patterns[start:end])) or fnmatchcase(name, pattern):
                    self._unmatched -= set(range(start, end))
                    found = True
        return found
