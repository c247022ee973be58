"""Starts the process that watches a run's records, for the webhook and to end a hung job.

A verdict takes every rank's record and seconds of CPU, and must also come when this process is frozen or killed.
"""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import msgspec

from otel_train._internal.host import outsiders
from otel_train._internal.schema.settings import Settings
from otel_train._internal.sinks.record.file import make_folder
from otel_train._internal.supervisor.protocol import END_POSTED, Instructions
from otel_train._internal.util import background
from otel_train._internal.util.diagnostics import described, warn_once

_PROGRAM = "otel_train._internal.supervisor.process"
_LOCK = "supervisor.lock"


def start(settings: Settings, folder: Path, rank: int) -> background.Event:
    """Gives an event that is set when this process need not wait for it any longer."""
    instructions = Instructions(str(folder), os.getpid(), settings.webhook_url, settings.end_hung_after)
    posted = background.Event()

    def supervise() -> None:
        try:
            _run(instructions, rank, posted)
        except Exception as error:
            warn_once(f"nothing watches this run for the webhook or a hang ({described(error)})")
        finally:
            posted.set()

    try:
        background.start(supervise, "otel-train-supervisor")
    except RuntimeError:  # the interpreter is exiting
        posted.set()
    return posted


def _run(instructions: Instructions, rank: int, posted: background.Event) -> None:
    import fcntl

    make_folder(folder := Path(instructions.folder))
    with (folder / _LOCK).open("a") as lock:
        try:
            # The first rank in each folder. This kind of lock ends with the rank, whatever children it has left, so a
            # restart never finds it taken by the supervisor of the launch before.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError | PermissionError) or rank:  # or the file system has no locks
                return
        variables = os.environ.copy() | {"PYTHONPATH": os.pathsep.join(_installed()), "OMP_NUM_THREADS": "1"}
        process = outsiders.start([sys.executable, "-m", _PROGRAM], variables, folder)
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.json.encode(instructions) + b"\n")  # a command line would show the URL to all
        with process.stdout:
            for line in process.stdout:
                if (said := line.decode(errors="replace").strip()) == END_POSTED:
                    posted.set()
                else:
                    warn_once(said)


def _installed() -> list[str]:
    """Neither `opentelemetry-instrument`'s folder nor the script's, where a file may hide a module that we import."""
    ours = {str(Path(each).parents[1]) for each in (msgspec.__file__, sys.modules["otel_train"].__file__ or "")}
    return [path for path in sys.path if path in ours or path.endswith("-packages")]
