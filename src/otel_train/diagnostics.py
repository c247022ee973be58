"""Everything this package says to the user: on stderr, and each warning once."""

from __future__ import annotations

import contextlib
import re
import sys

_MAX_WARNINGS = 100
_said: set[str] = set()
# Control characters, line separators, changes of writing direction and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^?#\s]*)[?#]\S*")

strict = False


def printable(text: str, limit: int = 256) -> str:
    """Escape what would steer a terminal or fail to encode, and bound the length."""
    escaped = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text[: limit + 1])
    return escaped if len(escaped) <= limit else escaped[: limit - 3] + "..."


def without_credentials(text: str) -> str:
    """Drop the user, password and query of any URL in the text."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))


def say(message: str) -> None:
    # Not through `logging`, which the script may have pointed at stdout.
    with contextlib.suppress(Exception):
        sys.stderr.write(f"otel-train: {message}\n")
        sys.stderr.flush()


def warn_once(message: str, key: str | None = None) -> None:
    key = key or message
    if key not in _said and len(_said) < _MAX_WARNINGS:
        _said.add(key)
        say(printable(message, 600))


def fault(part: str, error: Exception) -> None:
    """Report a bug of ours. The caller switches that part off, and training goes on."""
    if strict:
        raise error
    warn_once(
        f"{part} is switched off after an internal error ({type(error).__name__}: {error}); training goes on",
        key=part,
    )
