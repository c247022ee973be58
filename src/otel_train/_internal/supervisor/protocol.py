"""What a rank and the process that watches its run say to each other."""

from __future__ import annotations

from msgspec import Struct

END_POSTED = "end posted"  # any other line from the supervisor is a warning for the user


class Instructions(Struct):
    folder: str  # the run's
    pid: int  # of the rank that has started it
    webhook_url: str | None
    end_hung_after: float | None
