"""The ETA at a fifth of the steps, on loops whose length only their options tell. Exits with 1 past 10%."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.loops import LOOPS, script

from otel_train._internal.schema.record_format import Progress

LIMIT = 0.1
WORK_SECONDS = 0.05


def error_at_a_fifth(source: str) -> float | None:
    silent = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source)
        command = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable, "train.py"]
        environment = {**os.environ, **silent, "WORK": str(WORK_SECONDS)}
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        lines = map(json.loads, next(Path(folder).glob(".otel-train/*/rank-0.jsonl")).read_text().splitlines())
    progress = [Progress(*line) for line in lines if isinstance(line, list)]
    fifth = next(each for each in progress if each.steps >= progress[-1].steps / 5)
    return None if fifth.remaining is None else fifth.remaining / (progress[-1].time - fifth.time) - 1


def main() -> int:
    met = True
    for name, (_, loop) in LOOPS.items():
        error = error_at_a_fifth(script(loop))
        print(f"  {name:<20}{'no ETA' if error is None else f'{error:+.1%}'}")
        met &= error is not None and abs(error) <= LIMIT
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
