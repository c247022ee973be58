"""Everything this package says to the user: on stderr, and each warning once."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any

from otel_train._internal.util.background import signals_blocked
from otel_train._internal.util.redaction import redacted

_MAX_REMEMBERED = 10_000
_said: set[str] = set()
# Control characters, line separators, changes of writing direction and lone surrogates.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"

strict = False


def printable(text: str, limit: int = 256) -> str:
    """Escape what would steer a terminal or fail to encode, and bound the length."""
    escaped = re.sub(_UNSAFE, lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return escaped if len(escaped) <= limit else escaped[: limit - 3] + "..."


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {redacted(str(error))}"


def say(message: str) -> None:
    # Not through `logging`, which the script may have pointed at stdout.
    stream: Any = sys.stderr
    text = f"otel-train: {message}\n"
    with contextlib.suppress(Exception), signals_blocked():
        if sys.stderr is not sys.__stderr__:
            stream.write(text)
            stream.flush()
            return
        # Past the buffer: what a failed write left there would fail again at exit, and change the exit code.
        stream.flush()
        unwritten = text.encode(stream.encoding, "backslashreplace")
        while unwritten:
            unwritten = unwritten[os.write(stream.fileno(), unwritten) :]


def warn_once(message: str, key: str | None = None) -> None:
    """A message whose words can change with every step needs a `key`."""
    key = key or message
    if key not in _said:
        if len(_said) >= _MAX_REMEMBERED:
            _said.pop()
        _said.add(key)
        say(printable(message, 600))


def fault(part: str, error: Exception) -> None:
    """Report a bug of ours. The caller switches that part off, and training goes on."""
    if strict:
        raise error
    warn_once(f"{part} is switched off after an internal error ({described(error)}); training goes on", key=part)
