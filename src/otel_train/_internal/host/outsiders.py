"""Starts programs that are not the script's children, so its `os.wait()` and its SIGCHLD handler never meet them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from otel_train._internal.util import background

_SIGACTION_BYTES = 256  # more than any system's `struct sigaction`. All zeros is the default action
# The shell ends at once. It would give a background command no stdin, unless that is named.
_LEAVE_BEHIND = 'exec 3<&0; "$@" <&3 3<&- &'


def start(command: Sequence[str], variables: Mapping[str, str], folder: Path | None = None) -> subprocess.Popen[bytes]:
    """Only the result's `stdin` and `stdout` are the program's. Its end shows as the end of that output."""
    has_shell = os.name == "posix"  # elsewhere there is no SIGCHLD either
    with _no_signal_of_children() if has_shell else contextlib.nullcontext():
        process: subprocess.Popen[bytes] = background.unpatched("subprocess", "Popen")(
            ["/bin/sh", "-c", _LEAVE_BEHIND, "sh", *command] if has_shell else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env=variables,
            start_new_session=True,
        )
        if has_shell:
            process.wait()
    return process


def output_of(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout
    with process:
        return process.stdout.read().decode(errors="replace")


@contextlib.contextmanager
def _no_signal_of_children() -> Iterator[None]:
    """Through the C library, since `signal.signal` is for the main thread only."""
    if not callable(handler := signal.getsignal(signal.SIGCHLD)):
        yield
        return
    sigaction = ctypes.PyDLL(None).sigaction
    default, theirs = (ctypes.create_string_buffer(_SIGACTION_BYTES) for _ in range(2))
    sigaction(signal.SIGCHLD, default, theirs)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGCHLD) is handler:
            sigaction(signal.SIGCHLD, default, None)  # which drops a signal that is still pending
            sigaction(signal.SIGCHLD, theirs, None)
        with contextlib.suppress(ChildProcessError, AttributeError):  # it has no child; macOS has no `waitid`
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # one of its own has ended meanwhile
                os.kill(os.getpid(), signal.SIGCHLD)
