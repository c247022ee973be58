"""What tells a saved file or folder from any other, under whatever name it has later."""

from __future__ import annotations

from typing import NamedTuple


class FileStamp(NamedTuple):
    inode: int
    modified: int  # nanoseconds, by the file system's clock
    size: int | None  # None while it may still grow: a folder, or a file that the script has open
