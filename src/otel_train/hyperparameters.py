"""Turns a script's configuration into attributes, leaving secrets out."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from otel_train.core.facts import Attribute
from otel_train.diagnostics import printable, without_credentials

_MAX_DEPTH = 5
_ALWAYS_SECRET = re.compile(r"secret|passw|passphrase|credential|api.?key", re.IGNORECASE)
# `max_tokens=512` and `key_dim=64` are no secrets, so these count only for text.
_SECRET_IF_TEXT = re.compile(r"token(?!iz)|key(?![a-z])|auth(?!or(?!iz))|pwd|pass(?![a-z])|cookie|webhook|dsn", re.I)
_ENVIRONMENT_OR_COMMAND = {"env", "environ", "environment_variables", "argv", "cmd", "cmdline", "command"}


def flatten(configuration: object) -> dict[str, Attribute]:
    fields = _fields(configuration)
    if fields is None:
        raise TypeError(
            "otel_train.init(hyperparameters=...): expected a mapping, a dataclass or an argparse namespace, "
            f"not {type(configuration).__name__}"
        )
    return dict(_flatten(fields, "", 0))


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return {} if value is os.environ else value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _flatten(fields: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Attribute]]:
    for key, value in fields.items():
        name = f"{prefix}{key}"
        if _ALWAYS_SECRET.search(name):
            continue
        nested = _fields(value)
        # `env="CartPole-v1"` is a hyperparameter; a mapping or a list under that name is not.
        if str(key).lower() in _ENVIRONMENT_OR_COMMAND and not (key == "env" and isinstance(value, str)):
            continue
        if nested is not None:
            if depth < _MAX_DEPTH:
                yield from _flatten(nested, f"{name}.", depth + 1)
        elif (plain := _plain(value)) is not None and not (isinstance(plain, str) and _SECRET_IF_TEXT.search(name)):
            yield printable(name, 128), plain


def _plain(value: Any) -> Attribute | None:
    """None for any object whose text might hold anything."""
    if isinstance(value, enum.Enum):
        return value.name
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool | float):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**63 else None  # a larger one fails the whole export
    if isinstance(value, str | os.PathLike):
        return printable(without_credentials(os.fsdecode(value)))
    if isinstance(value, Sequence) and all(isinstance(item, int | float | str) for item in value[:64]):
        return None if isinstance(value, bytes) else printable(str([_plain(item) for item in value[:64]]))
    return None
