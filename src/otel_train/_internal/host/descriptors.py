"""Keeps our file descriptors apart from the script's. One that closes them all gets their numbers for its own files."""

from __future__ import annotations

import os

_LOWEST = 512


def high_duplicate(descriptor: int) -> int:
    """With a number that the script is unlikely to get."""
    import fcntl
    import resource

    lowest = min(_LOWEST, abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 2)
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)


def is_still_on(descriptor: int, opened: os.stat_result | None) -> bool:
    """Whether the number still stands for the file that we opened."""
    try:
        return opened is not None and os.path.samestat(os.fstat(descriptor), opened)
    except OSError:
        return False
