"""Where otel-train's CPU time goes on 30 ms steps, apart from the hooks. It has no limit."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sink
from overhead import LONG_STEP, WARM_UP_STEPS

UNTIMED_STEPS, STEPS = 500, 1500


def train() -> None:
    import tiny_step

    from otel_train._internal.core.figures import FigureReader
    from otel_train._internal.core.run import Run
    from otel_train._internal.runtime.lifecycle import Runs
    from otel_train._internal.sinks.otel import OtelSink
    from otel_train._internal.sinks.record_file import RecordFile
    from otel_train._internal.sinks.recorder import Recorder

    parts = {
        "training thread, once a tick": (Runs, "check_in"),
        "the ticks in all": (Runs, "tick"),
        "  facts into steps": (Run, "take"),
        "  spans and histograms": (OtelSink, "write"),
        "  reading the figures": (FigureReader, "read"),
        "  the record's lines": (Recorder, "write"),
        "writing the record": (RecordFile, "_write"),
    }
    seconds = Counter()

    def time_part(title: str, owner: type, name: str) -> None:
        original = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time()
            result = original(*arguments, **keywords)
            seconds[title] += time.thread_time() - began
            return result

        setattr(owner, name, timed)

    def lengths(_: object) -> Iterator[float]:
        yield from [0.0] * WARM_UP_STEPS + [LONG_STEP] * UNTIMED_STEPS
        for title, place in parts.items():
            time_part(title, *place)
        yield from [LONG_STEP] * STEPS

    tiny_step.turns = lengths
    tiny_step.main("otel-train")
    for title in parts:
        print(f"  {title:<32}{seconds[title] / STEPS * 1e6:4.0f} µs a step")


def main() -> int:
    with sink.endpoint() as url:
        command, environment = sink.instrumented(url, [__file__, "train"])
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] else main())
