"""Lets `list` and `compare` see that two runs differ in a withheld value, in their first weights or in their data.

A plain digest of a password or a sample can be guessed. So it is keyed, and the key stays in the user's home,
apart from records.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from otel_train._internal.schema.record_format import Fingerprints
from otel_train._internal.sinks.sink import Digests
from otel_train._internal.util.harmless import Masked

_KEY_BYTES = 32


def fingerprints(values: Mapping[str, object]) -> dict[str, str]:
    """Empty where no key can be kept."""
    hidden = {name: value.digest for name, value in values.items() if type(value) is Masked}
    if not hidden or (key := _key()) is None:
        return {}
    return {name: f"{_keyed(key, b'', 8)}:{_keyed(key, each + ascii(name).encode())}" for name, each in hidden.items()}


def of_training(digests: Digests) -> Fingerprints:
    if (key := _key()) is None:
        return Fingerprints(among_ranks=digests.among_ranks)
    weights = _keyed(key, digests.weights) if digests.weights else None
    inputs = {step: _keyed(key, digest) for step, digest in digests.inputs.items()}
    return Fingerprints(_keyed(key, b"", 8), weights, digests.is_sharded, inputs, digests.among_ranks)


def _keyed(key: bytes, digest: bytes, digits: int = 12) -> str:
    return hmac.digest(key, digest, "sha256").hex()[:digits]


@functools.cache
def _key() -> bytes | None:
    with contextlib.suppress(OSError, RuntimeError):  # there is no home, or it is read-only
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "otel-train", "key")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A sweep's runs start together. The link lets only one of their keys in, and only whole.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(os.urandom(_KEY_BYTES))
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        return key if len(key := path.read_bytes()) == _KEY_BYTES else None
    return None
