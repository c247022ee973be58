"""A token bucket, for events, spans and record lines."""

from __future__ import annotations


class RateLimit:
    """Allows `burst` at once, and then `per_second`."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left = float(burst)
        self._at: float | None = None

    def take(self, now: float) -> bool:
        if room := self.has_room(now):
            self._left -= 1
        return room

    def has_room(self, now: float) -> bool:
        if self._at is None or now > self._at:
            self._left = min(self._burst, self._left + (now - (self._at or now)) * self._per_second)
            self._at = now
        return self._left >= 1

    def spend(self, amount: float) -> None:
        """May go below zero, which delays what comes next."""
        self._left -= amount
