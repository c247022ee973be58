"""Takes secrets out of text before it leaves the process. docs/secrets.md has the rules."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import quote

from otel_train._internal.util.randomness import is_base64, is_issued_token, may_be_a_token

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

_COUNT = r"(^|[._])(max|min|num|n|nb|total)_[^.]*$"
_MAY_BE_AN_ID = r"(token|key|header|session)$"  # as in `mask_token=103`
_LARGEST_ID = 99_999
# Stricter, since a value that has such a name is removed from any text.
_SURELY_SECRET = r"secret|passw|passphrase|(^|[._])pass$|[._]pwd$|(api|access|private).?key"
_SECRET_VARIABLE = rf"{_SURELY_SECRET}|token$|key$"
_NAMES_A_PLACE = r"[._](file|dir|path|name)$"

_URL_USER = r"(?<=://)([^/\s:@]*:\S*|[^/\s]*)@|(?<![^\s'\"(=])[\w.%+-]+:(?!//)[^\s@]+@"
_PORT_OR_PASSWORD = r"[^:]*:\d+/"  # a password that was never escaped may have a slash in it
_URL_QUERY = r"(://[^?#\s]*)[?#][^\s'\"]*|\?[\w.-]+=[^\s'\"]*"
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|(?:(?i:bearer|basic|token) +)?[^\s'",;&)}]+)"""
_NAMED_VALUE = rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?P<between>["']? *[=:] *| +){_VALUE})"""
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]+-----.*"

_PART = r"(?!\d+ bytes)[\w.+:@~%=-]+"  # of a path or a sentence; an allocation's size is no token
_BASE64 = r"(?<![\w./+~-])[A-Za-z0-9+/]{30,}={0,2}"  # its slashes make it look like a path
_SHORTEST_PASSWORD, _MAX_REMEMBERED = 6, 100

_remembered: set[str] = set()


def redacted(text: str) -> str:
    """Any free text, such as an error or a URL, less whatever may be a secret."""
    text = _without_known_secrets(text)
    if len(text) > _MAX_CHARACTERS:  # half of a secret would no longer look like one
        text = text[:_MAX_CHARACTERS].rpartition(" ")[0] + " ..."
    text = _without_named_secrets(without_credentials(re.sub(_PRIVATE_KEY, WITHHELD, text)))
    text = re.sub(_BASE64, lambda found: _stand_in(found[0]) if is_base64(found[0]) else found[0], text)
    return re.sub(_PART, lambda part: _stand_in(part[0]) if may_be_a_token(part[0]) else part[0], text)


def redacted_path(text: str) -> str:
    """For a path, or a line of a stack. A local one may look random: trackers name their folders by hashes."""
    if "://" in text or len(text) > _MAX_CHARACTERS:
        return redacted(text)
    text = "/".join(map(_without_named_secrets, without_credentials(_without_known_secrets(text)).split("/")))
    return re.sub(_PART, lambda part: _stand_in(part[0]) if is_issued_token(part[0]) else part[0], text)


def remember_if_secret(name: str, value: str) -> None:
    """A password that the script was given may turn up in an error, or in another option."""
    words = _words(name)
    is_secret = re.search(rf"{_SURELY_SECRET}|(hub|hf|auth|access|api)_token$", words)
    if is_secret and not re.search(_NAMES_A_PLACE, words) and len(_remembered) < _MAX_REMEMBERED:
        _remembered.add(value)


def without_credentials(text: str) -> str:
    """Drop the user, password and query of any URL in the text."""
    return re.sub(_URL_QUERY, r"\1", re.sub(_URL_USER, _in_place_of_a_user, text))


def is_allowed(name: str, patterns: Iterable[str] | None) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns or ())


def is_secret_name(name: str, of_text: bool = True) -> bool:
    words = _words(name)
    return bool(re.search(_SECRET_NAME, words) or re.search(_SECRET_IF_TEXT if of_text else _SECRET_IF_LAST, words))


def is_secret_value(name: str, value: object) -> bool:
    """By its name. A switch is never one, and neither is a count such as `max_token=4096`."""
    text, words = str(value), _words(name)
    if text.lower() in ("true", "false"):
        return False
    if not re.fullmatch(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?", text):
        return is_secret_name(name)
    is_small_id = re.search(_MAY_BE_AN_ID, words) and abs(float(text)) <= _LARGEST_ID
    is_count = is_small_id or re.search(_COUNT, words)
    return bool(re.search(_SECRET_NAME, words)) or (is_secret_name(name, of_text=False) and not is_count)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()


def _in_place_of_a_user(found: re.Match[str]) -> str:
    """What may have been the host and a path leaves a mark, so that the rest is not taken for the host."""
    return f"{WITHHELD}@" if re.match(_PORT_OR_PASSWORD, found[0]) or found[0] == f"{WITHHELD}@" else ""


def _without_named_secrets(text: str) -> str:
    """As in `password=x`, `"api_key": "x"`, `--token x` and `Bearer x`."""
    kept: list[str] = []
    position = 0
    for found in re.finditer(_NAMED_VALUE, text):
        name, between, value = found["name"], found["between"], found["value"]
        is_named = is_secret_name(name, of_text=False)
        if between.isspace():
            is_flag = name.startswith("-") or (re.search(r"\w[._]\w", name) and name.isupper())  # or `DB.PASS x`
            secret = name.lower() == "bearer" or bool(is_flag and is_named and is_secret_value(name, value))
        else:
            secret = (is_named or ("=" in between and not value[0].isdigit())) and is_secret_value(name, value)
        if secret and found.start() >= position:
            kept += text[position : found.start("value")], WITHHELD
            position = found.end("value")
    return "".join([*kept, text[position:]])


def _without_known_secrets(text: str) -> str:
    """One that a person chose looks like any other word. It may also stand as a URL or `repr` would write it."""
    secrets = {value for name, value in os.environ.copy().items() if _is_a_secret_variable(name)}
    for secret in sorted(map(str.strip, secrets | _remembered), key=len, reverse=True):
        if len(secret) >= _SHORTEST_PASSWORD:
            for form in secret, quote(secret, safe="", errors="replace"), repr(secret)[1:-1]:
                text = text.replace(form, WITHHELD)
    return text


@functools.lru_cache(4096)
def _is_a_secret_variable(name: str) -> bool:
    return bool(re.search(_SECRET_VARIABLE, words := _words(name))) and not re.search(_NAMES_A_PLACE, words)


def _stand_in(token: str) -> str:
    """Paths that differ must go on differing, or one checkpoint would seem to have overwritten another."""
    import hashlib

    return f"[withheld-{hashlib.sha256(ascii(token).encode()).hexdigest()[:6]}]"
