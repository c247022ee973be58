"""Turns a script's configuration into attributes. Only values that are known to be harmless are shown."""

from __future__ import annotations

import enum
import itertools
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

from otel_train._internal.core.facts import MAX_HYPERPARAMETERS, Attribute
from otel_train._internal.runtime import runs
from otel_train._internal.util import stored
from otel_train._internal.util.diagnostics import printable, warn_once
from otel_train._internal.util.redaction import WITHHELD, is_allowed, is_secret_name, redacted, without_credentials

_MAX_DEPTH = 5
_MAX_ENTRIES = 1000  # how many are examined
_MAX_ITEMS = 64
_MAX_CHARACTERS = 1024
_PLAIN_WORD = re.compile(r"[\w.+-]{0,48}|[A-Za-z][\w.-]{0,40}:\d{1,5}|[\d.:,x]{1,24}")  # or cuda:0, or 0,1
_PATH_OR_URL = re.compile(r"[A-Za-z][\w+.:-]*://\S*|(/|~/|\.\.?[/\\]|[A-Za-z]:\\|\\\\)((?! -)[^\n])*")
_RELATIVE_PATH = re.compile(r"[\w.+=*@-]+([/\\][\w.+=*{}@-]*)+")
_MENTIONS_A_SECRET = re.compile(r"(?i)secret|passw|api.?key|^-*(auth|authorization|bearer)$")
_IN_A_COMMAND = re.compile(r"--?[A-Za-z].*|(.*/)?(python[\d.]*|torchrun|srun|mpirun|(ba|z)?sh|curl|.*\.(py|sh))")
_COMMAND_NAME = re.compile(r"(?i)(^|[._])(argv|cmd|cmdline|command|command_line)$")
_ENVIRONMENT_NAME = re.compile(r"(?i)(^|[._])(env|environ|environment|env_vars|environment_variables)$")


class _Table(NamedTuple):
    prefix: str
    entries: dict[Any, Any]
    around: tuple[int, ...]  # the ids of this table and of its parents, to detect cycles
    secret: bool = False


def flatten(
    *configurations: object, allowed: Sequence[str] | None = None, limit: int = MAX_HYPERPARAMETERS
) -> dict[str, Attribute]:
    """Nested names are joined by dots. `allowed` overrides the setting `allow`."""
    patterns = (runs.settings().allow or ()) if allowed is None else allowed
    roots = [_Table("", _entries(each) or {}, (id(each),), _is_environment(each)) for each in configurations]
    found: dict[str, Attribute] = {}
    for count, entry in enumerate(_shallow_first([root for root in roots if not root.secret], patterns, limit)):
        if entry is None or count >= _MAX_ENTRIES or len(found) >= limit:
            warn_once(f"only {limit} hyperparameters are kept, the least nested first")
            if entry is not None:
                break
        elif entry[1] is not None:
            found[printable(redacted(entry[0]), 128)] = entry[1]
    return found


def is_configuration(value: object) -> bool:
    return _entries(value) is not None


def _shallow_first(
    level: list[_Table], allowed: Sequence[str], limit: int
) -> Iterator[tuple[str, Attribute | None] | None]:
    """Each name with the value to show, the least nested first. A bare None says that entries were skipped."""
    while level:
        deeper = []
        for table in level:
            items: Any = dict.items(table.entries)
            if len(items) > limit:  # keep both ends: a long table's middle is usually data
                yield None
                half = limit // 2
                items = [*itertools.islice(items, half), *[*itertools.islice(reversed(items), half)][::-1]]
            for key, value in list(items):
                if (word := _scalar(key)) is None or id(value) in table.around:
                    continue
                name, inner = f"{table.prefix}{word}"[:_MAX_CHARACTERS], _entries(value)
                listed = is_allowed(name, allowed)
                secret = not listed and (table.secret or is_secret_name(name, of_text=False))
                if inner is None:
                    yield name, WITHHELD if secret and value is not None else _shown(name, value, listed)
                elif _is_environment(value, name) or (secret and not any(f"{name}." in each for each in allowed)):
                    yield name, WITHHELD
                else:
                    yield name, None
                    deeper += [_Table(f"{name}.", inner, (*table.around, id(value)), secret)]
        # Small tables first, so that a vocabulary doesn't use up the limit before the optimizer's settings.
        level = sorted((each for each in deeper if len(each.around) <= _MAX_DEPTH + 1), key=_size)


def _size(table: _Table) -> int:
    return dict.__len__(table.entries)


def _entries(value: Any) -> dict[Any, Any] | None:
    if issubclass(type(value), Namespace | SimpleNamespace):
        return stored.attributes(value)
    return stored.table(_unresolved(value, "DictConfig"))


def _unresolved(value: Any, kind: str) -> Any:
    """Reading an OmegaConf container would run its resolvers, `oc.env` among them, and raise at a missing value."""
    omegaconf: Any = sys.modules.get("omegaconf")
    if issubclass(type(value), getattr(omegaconf, kind, ())):
        return omegaconf.OmegaConf.to_container(value, resolve=False)
    return value


def _is_environment(value: Any, name: str = "") -> bool:
    """Whether it is `os.environ` or a copy. An `env` with lower-case keys, as in reinforcement learning, is not."""
    entries = _entries(value) or {}
    if value is os.environ or (type(path := dict.get(entries, "PATH")) is str and path == os.getenv("PATH")):
        return True
    keys = itertools.islice(dict.keys(entries), _MAX_ITEMS)
    return bool(_ENVIRONMENT_NAME.search(name)) and any(type(key) is str and key.isupper() for key in keys)


def _shown(name: str, value: Any, allowed: bool) -> Attribute | None:
    """None for any other object, since its text might hold a secret."""
    if (items := stored.sequence(_unresolved(value, "ListConfig"))) is not None:
        return _shown_list(name, [_scalar(item) for item in itertools.islice(items, _MAX_ITEMS)], allowed)
    plain = _scalar(value)
    if not isinstance(plain, str):
        return plain
    if _COMMAND_NAME.search(name):
        return WITHHELD
    if allowed:
        return printable(without_credentials(plain[:_MAX_CHARACTERS]))
    return WITHHELD if is_secret_name(name) else printable(_harmless(plain))


def _shown_list(name: str, items: list[Attribute | None], allowed: bool) -> str | None:
    if any(isinstance(item, str) and _IN_A_COMMAND.fullmatch(item[:_MAX_CHARACTERS]) for item in items):
        return WITHHELD
    shown = [_shown(name, item, allowed) for item in items]
    return WITHHELD if WITHHELD in shown else None if None in shown else printable(str(shown))


def _harmless(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:
        return WITHHELD
    if _PATH_OR_URL.fullmatch(text):
        return redacted(text)
    plain = (_PLAIN_WORD.fullmatch(text) or _RELATIVE_PATH.fullmatch(text)) and not _MENTIONS_A_SECRET.search(text)
    return text if plain and redacted(text) == text else WITHHELD


def _scalar(value: Any) -> Attribute | None:
    kind = type(value)
    if issubclass(kind, enum.Enum):
        return str(value._name_)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        kind = type(value := value.item())
    if kind is bool:
        return bool(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, int):
        return number if abs(number := int.__int__(value)) < 2**63 else None  # a larger one fails the whole export
    if issubclass(kind, PurePath):
        return PurePath.__str__(value)
    return str.__str__(value) if issubclass(kind, str) else None
