"""Checks `schema/features.py` against the installed frameworks.

They are imported in a child process with no GPU visible, since an import may start a device, hang or crash.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from otel_train._internal.schema import features
from otel_train._internal.util.diagnostics import described

_SECONDS = 180


class Result(NamedTuple):
    package: str
    lost: dict[str, str]  # for each feature that is off, the name that is missing
    error: str | None = None  # why it could not be checked


def check(packages: list[str]) -> Iterator[Result]:
    if not packages:
        return
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    try:
        command = [sys.executable, "-m", __name__, *packages]
        output = subprocess.run(command, env=variables, capture_output=True, timeout=_SECONDS, check=False).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    results = [Result(*json.loads(line)) for line in output.splitlines() if line.startswith(b'["')]
    yield from results
    for package in packages[len(results) :]:
        yield Result(package, {}, "the import of a framework hung or crashed")


def _check_here(package: str) -> Result:
    try:
        missing = {each.lost: features.missing_name(each) for each in features.TABLE if each.package == package}
    except Exception as error:  # whatever its import raises
        return Result(package, {}, described(error))
    return Result(package, {lost: name for lost, name in missing.items() if name})


if __name__ == "__main__":
    for _package in sys.argv[1:]:
        with contextlib.redirect_stdout(sys.stderr):
            _result = _check_here(_package)
        sys.stdout.write(f"\n{json.dumps(_result)}\n")
        sys.stdout.flush()
