"""Which code is running: the script's git commit, and the frameworks' versions."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import ClassVar

from otel_train._internal.host import outsiders
from otel_train._internal.schema import record_format
from otel_train._internal.schema.releases import SUPPORTED
from otel_train._internal.schema.settings import first_folder
from otel_train._internal.util import background, stored
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted

LONGEST_WAIT_SECONDS = 0.3  # for git, at the end of a run that was shorter than it takes

_PACKAGES = *SUPPORTED, "tensorflow", "flax", "optax", "deepspeed", "trl", "peft", "timm", "torchvision", "numpy"
_STATUS = "git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "--branch", "-unormal"
# A change to a tracked file; a Python file that is not tracked; or the script's folder, if none of it is.
_DIRTY = r'(?m)^[12u] |^\? .*\.py"?$|^\? (\.\.?/)+$'
_FRESH_SECONDS = 60.0  # the trials of a sweep share one answer


class RunningCode:
    _latest: ClassVar[RunningCode | None] = None

    def __init__(self) -> None:
        self._asked = os.getpid(), time.monotonic()
        self._found = record_format.Code(versions=_versions())
        self._answered: background.Event | None = None
        # Started here, while the script stands in our hook and so can't be waiting for a child of its own.
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # the last: the interpreter is exiting
            if (folder := _folder_in_a_repository()) is not None:
                variables = {name: value for name, value in os.environ.copy().items() if not name.startswith("GIT_")}
                git = outsiders.start(_STATUS, variables, folder)
                self._answered = background.start(lambda: self._read(outsiders.output_of(git)), "otel-train-git")

    @classmethod
    def of_this_process(cls) -> RunningCode:
        pid, at = cls._latest._asked if cls._latest else (None, 0.0)
        if cls._latest is None or pid != os.getpid() or time.monotonic() - at > _FRESH_SECONDS:
            cls._latest = cls()
        return cls._latest

    def is_known(self, seconds: float) -> bool:
        """After a wait of some seconds it always is, if only without the commit."""
        left = min(seconds, self._asked[1] + seconds - time.monotonic())
        return self._answered is None or self._answered.wait(left) or seconds > 0

    def line(self) -> record_format.Code:
        return self._found

    def _read(self, status: str) -> None:
        if commit := re.search(r"(?m)^# branch\.oid ([0-9a-f]{40,64})$", status):
            self._found = record_format.Code(commit[1], bool(re.search(_DIRTY, status)), self._found.versions)


def _folder_in_a_repository() -> Path | None:
    script = stored.attributes(sys.modules.get("__main__")).get("__file__")
    folder = (Path(first_folder, script).resolve().parent) if type(script) is str else Path(first_folder)
    if {"site-packages", "dist-packages", "bin"} & {*folder.parts[-3:]}:  # an installed trainer
        folder = Path(first_folder)
    return folder if any((each / ".git").exists() for each in (folder, *folder.parents)) else None


def _versions() -> dict[str, str]:
    """Of those that the script has imported."""
    found = {name: stored.attributes(sys.modules.get(name)).get("__version__") for name in _PACKAGES}
    known = {name: str.__str__(version) for name, version in found.items() if issubclass(type(version), str)}
    return {
        name: printable(redacted(each), 64) for name, each in {"python": platform.python_version(), **known}.items()
    }
