"""What otel-train adds to `opentelemetry-instrument python -c pass`. Exits with 1 past the limit.

The environment without it is this one, less this package's entry points. The two start in turns.
"""

import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import sink
from contest import spread

MAX_MILLISECONDS = 30
REPEATS = 40


def python_of(folder: Path, with_ours: bool) -> Path:
    """In a new environment that has links to this one's packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if with_ours or "otel_train" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def milliseconds(url: str, python: Path) -> float:
    (launcher, *_), environment = sink.instrumented(url, [])
    began = time.perf_counter()
    subprocess.run([python, launcher, python, "-c", "pass"], env=environment, check=True)
    return (time.perf_counter() - began) * 1000


def main() -> int:
    with tempfile.TemporaryDirectory() as root, sink.endpoint() as url:
        pythons = [python_of(Path(root, str(with_ours)), with_ours) for with_ours in (False, True)]
        _, *pairs = ([milliseconds(url, python) for python in pythons] for _ in range(REPEATS + 1))
    without, ours = (list(times) for times in zip(*pairs, strict=True))
    low, added, high = statistics.quantiles(second - first for first, second in zip(without, ours, strict=True))
    print(f"  without otel-train {spread(without)} ms, with it {spread(ours)} ms")
    print(f"  it adds {added:.0f} ms, with quartiles of {low:.0f} and {high:.0f}")
    return int(added > MAX_MILLISECONDS)


if __name__ == "__main__":
    sys.exit(main())
