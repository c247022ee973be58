"""Which hyperparameters are shown: only those of a form that is known to be harmless. docs/secrets.md has the rules."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence

from otel_train._internal.util.redaction import WITHHELD, is_secret_name, is_secret_value, redacted, redacted_path

MAX_CHARACTERS = 1024

# The patterns are compiled when they are first used, since every process imports this module.
_WORD = r"([\w.+-]{1,48}|[A-Za-z][\w.-]{0,40}:\d{1,5}|[\d.:x]{1,24})"  # or cuda:0
_SLICED = rf"{_WORD}\[[\d%: -]{{1,24}}\]"  # a part of a data set
_RELATIVE_PATH = r"[\w.+=*@-]+([/\\]([\w.+=*{}@-]+( \(?\w[\w.)-]*){0,2})?)+"
_ITEM = rf"{_WORD}|{_SLICED}(\+{_SLICED}){{0,8}}|{_RELATIVE_PATH}"
_ABSOLUTE_PATH = r"(/|~/|\.\.?[/\\]|[A-Za-z]:\\|\\\\)((?! -)[^\n])*"
_URL = r"[A-Za-z][\w+.:-]*://\S*"
_MENTIONS_A_SECRET = r"(?i)secret|passw|api.?key|^-*(auth|authorization|bearer)$"


class Masked(str):
    """What is shown in place of a value. The digest stays in this process, and tells only whether two values differ."""

    digest: bytes


def masked(value: object, shown: str = WITHHELD) -> Masked:
    import hashlib

    found = Masked(shown)
    found.digest = hashlib.sha256(ascii(value).encode()).digest()
    return found


def shown_text(name: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS or is_secret_value(name, text):
        return WITHHELD
    if re.fullmatch(_URL, text):
        return redacted(text)
    if re.fullmatch(_ABSOLUTE_PATH, text):
        return _redacted_unless_local(text)
    if re.search(_MENTIONS_A_SECRET, text) or not _is_plain(text):
        return WITHHELD
    return text if _redacted_unless_local(text) == text else WITHHELD


def names_a_secret(items: Sequence[object]) -> bool:
    """As in `DB.PASS x`: in a list, an item may be the name of the next."""
    return any(
        type(name) is str and is_secret_name(name, of_text=False) and is_secret_value(name, value)
        for name, value in itertools.pairwise(items)
    )


def _is_plain(text: str) -> bool:
    """A word or a path, or several with commas between them, as a list or a tuple is typed."""
    # The vowels of many scripts are marks, which a pattern does not take for letters.
    letters = "".join("a" if unicodedata.category(each)[0] == "M" or each in "\u200c\u200d" else each for each in text)
    if not letters or re.fullmatch(_ITEM, letters):
        return _has_no_sentence(letters)
    items = [each.strip(" ()[]'\"") if not re.search(r"\w\[", each) else each.strip() for each in letters.split(",")]
    is_balanced = all(letters.count(left) == letters.count(right) for left, right in ("()", "[]"))
    is_list = all(not each or (re.fullmatch(_ITEM, each) and " " not in each) for each in items)
    return is_balanced and is_list and not names_a_secret(items)


def _has_no_sentence(item: str) -> bool:
    """`and/or log in` is no path. One with a space has a folder or a file's extension after it."""
    return " " not in item or "[" in item or bool(re.search(r"[/\\]|\.\w{1,11}$", item.rpartition(" ")[2]))


def _redacted_unless_local(text: str) -> str:
    """A webhook's path, or a token with slashes in it, looks like a local path. The disk tells them apart."""
    if (safe := redacted(text)) == text or "/" not in text.strip("/"):
        return safe
    folder = os.path.dirname(os.path.expanduser(text).rstrip("/"))
    return redacted_path(text) if os.path.isdir(folder) else safe
