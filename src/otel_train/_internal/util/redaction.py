"""Takes secrets out of text before it leaves the process. docs/secrets.md has the rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

WITHHELD = "[withheld]"
_MAX_CHARACTERS = 4000

# The patterns are compiled when they are first used, since every process imports this module.
_SECRET_NAME = (
    r"secret|passw|passphrase|passcode|credential|(api|access|private|licen[cs]e|ssh|signing|encryption).?key"
)
_SHORT_NAMES = r"(?<![a-z])(pw|pat|pin|otp|sig|sas|salt|creds?|login|session|headers?|cert)"
_AMBIGUOUS = rf"key|pass|pwd|cookie|webhook|dsn|bearer|jwt|signature|connection.?string|conn.?str|{_SHORT_NAMES}"
# `max_tokens=512` and `key_dim=64` are no secrets, so for a number these count only at the end of the name.
_SECRET_IF_TEXT = rf"token(?!i[sz][ea])|auth(?!or(?!i[sz]))|({_AMBIGUOUS})s?(?![a-z])"
_SECRET_IF_LAST = rf"((?<!per_|pad_|eos_|bos_|unk_|sep_|cls_)token|auth|authorization|{_AMBIGUOUS})$"

# A password that was never escaped may have a slash in it, which tells it from a port.
_URL_USER = r"(?<=://)([^/\s:@]*:(?!\d+/)\S*|[^/\s]*)@|(?<![^\s'\"(=])[\w.%+-]+:(?!//)[^\s@]+@"
_URL_QUERY = r"(://[^?#\s]*)[?#][^\s'\"]*|\?[\w.-]+=[^\s'\"]*"
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|(?:(?i:bearer|basic|token) +)?[^\s'",;&)}]+)"""
_NAMED_VALUE = rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?P<between>["']? *[=:] *| +){_VALUE})"""
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]+-----.*"

_PART = r"(?!\d+ bytes)[\w.+:@~%=-]+"  # of a path or a sentence; an allocation's size is no token
_BASE64 = r"(?<![\w./+~-])[A-Za-z0-9+/]{30,}={0,2}"  # its slashes make it look like a path
_KNOWN_TOKEN = (
    r"(?<![A-Za-z0-9])(hf|sk|[sr]k_live|[sr]k_test|gh[pousr]|github_pat|glpat|xox[a-z]|pypi|npm|gsk|r8|nvapi|ya29)[_.-]"
    r"[\w-]*?([A-Za-z0-9]{16}|[A-Z][a-z]*\d|\d{6})|(AKIA|ASIA)[A-Z0-9]{12}|AIza[\w-]{20}|eyJ[\w-]{10}"
    r"|(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
_SEGMENT = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+"
_READABLE_SEGMENT = r"(?=.*[AEIOUaeiouy])[A-Z]?[a-z]{2,}(?<=...)|[0-9]{4,}"
_SHORTEST_TOKEN, _LONGEST_WORD, _LONGEST_NUMBER = 12, 19, 15
_SHORTEST_PASSWORD = 6


def redacted(text: str) -> str:
    """Any free text, such as an error, a path or a line of a stack, less whatever may be a secret."""
    if len(text) > _MAX_CHARACTERS:  # half of a secret would no longer look like one
        text = text[:_MAX_CHARACTERS].rpartition(" ")[0] + " ..."
    text = _without_named_secrets(without_credentials(re.sub(_PRIVATE_KEY, WITHHELD, text)))
    text = re.sub(_BASE64, lambda found: _stand_in(found[0]) if _is_base64(found[0]) else found[0], text)
    passwords = _passwords_in_environment()
    return re.sub(
        _PART, lambda part: _stand_in(part[0]) if part[0] in passwords or _is_token(part[0]) else part[0], text
    )


def without_credentials(text: str) -> str:
    """Drop the user, password and query of any URL in the text."""
    return re.sub(_URL_QUERY, r"\1", re.sub(_URL_USER, "", text))


def is_allowed(name: str, patterns: Iterable[str] | None) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns or ())


def is_secret_name(name: str, of_text: bool = True) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    return bool(re.search(_SECRET_NAME, words) or re.search(_SECRET_IF_TEXT if of_text else _SECRET_IF_LAST, words))


def _without_named_secrets(text: str) -> str:
    """As in `password=x`, `"api_key": "x"`, `--token x` and `Bearer x`."""
    kept: list[str] = []
    position = 0
    for found in re.finditer(_NAMED_VALUE, text):
        name, between = found["name"], found["between"]
        if between.isspace():
            secret = name.lower() == "bearer" or (name.startswith("-") and is_secret_name(name, of_text=False))
        else:
            secret = is_secret_name(name, of_text=False) or ("=" in between and _names_text(name, found["value"]))
        if secret and found.start() >= position:
            kept += text[position : found.start("value")], WITHHELD
            position = found.end("value")
    return "".join([*kept, text[position:]])


def _names_text(name: str, value: str) -> bool:
    return not value[0].isdigit() and is_secret_name(name)


def _passwords_in_environment() -> set[str]:
    """One that a person chose looks like any other word."""
    return {
        value
        for name, value in os.environ.copy().items()
        if len(value) >= _SHORTEST_PASSWORD and re.search(r"(?i)secret|passw|token$|key$", name)
    }


def _stand_in(token: str) -> str:
    """Paths that differ must go on differing, or one checkpoint would seem to have overwritten another."""
    if len(token) < _SHORTEST_TOKEN:  # few enough characters to be guessed from a digest
        return WITHHELD
    import hashlib

    return f"[withheld-{hashlib.sha256(ascii(token).encode()).hexdigest()[:6]}]"


def _is_token(part: str) -> bool:
    if len(part) < _SHORTEST_TOKEN:
        return False
    runs = re.findall(r"[A-Za-z0-9]+", part)
    # URL-safe base64 has dashes and underscores among its characters.
    return bool(re.search(_KNOWN_TOKEN, part)) or any(map(_is_random, runs)) or (len(part) >= 20 and _is_base64(part))


def _is_base64(text: str) -> bool:
    """By how often a lower-case letter comes before a capital: about one time in six, and far less in any name."""
    changes = len(re.findall(r"[a-z][A-Z]", text))
    return changes >= max(3, len(text) / 15) and _readable_share(re.findall(_SEGMENT, text)) < 0.6


def _is_random(run: str) -> bool:
    if len(run) < _SHORTEST_TOKEN:
        return False
    segments = re.findall(_SEGMENT, run)
    if any(len(each) > (_LONGEST_NUMBER if each.isdigit() else _LONGEST_WORD) for each in segments):
        return True
    # So long a name would have capitals or underscores between its words.
    if re.fullmatch(r"[0-9a-f]{16,}|[0-9A-F]{16,}|[0-9a-z]{24,}|[0-9A-Z]{24,}", run):
        return True
    if len(run) > _LONGEST_WORD:
        return len(run) / len(segments) < 3.5 or (len(segments) >= 3 and _readable_share(segments) < 0.75)
    return len(segments) >= 4 and _readable_share(segments) < 0.5


def _readable_share(segments: list[str]) -> float:
    return sum(len(each) for each in segments if re.fullmatch(_READABLE_SEGMENT, each)) / sum(map(len, segments))
