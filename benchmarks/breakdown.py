"""Where otel-train's time goes: in the background of 30 ms steps, and early in a large model's run. No limit."""

import itertools
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sink
from overhead import LONG_STEP, WARM_UP_STEPS

UNTIMED_STEPS, STEPS = 500, 1500
LARGE_MODELS, EARLY_STEPS = ("frozen-600", "transformer"), range(150, 500)


def by_part() -> None:
    import tiny_step
    from otel_train._internal.runtime.ticks import WatchedRuns

    from otel_train._internal.core.figures.snapshot import FigureReader
    from otel_train._internal.core.run import Run
    from otel_train._internal.sinks.otel.run import OtelSink
    from otel_train._internal.sinks.record.file import RecordFile
    from otel_train._internal.sinks.record.recorder import Recorder

    parts = {
        "training thread, once a tick": (WatchedRuns, "check_in"),
        "the ticks in all": (WatchedRuns, "tick"),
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


def by_step(model: str) -> None:
    """By `training.telemetry.time`, whose background part falls on the step in which a tick ends."""
    import tiny_step

    from otel_train._internal.util.own_time import spent

    readings = []

    def lengths(_: object) -> Iterator[float]:
        for _ in range(EARLY_STEPS.stop):
            readings.append(spent.seconds)
            yield 0.0
        readings.append(spent.seconds)

    tiny_step.turns = lengths
    tiny_step.main("otel-train", name=model)
    costs = [(after - before) * 1e6 for before, after in itertools.pairwise(readings[EARLY_STEPS.start :])]
    number = EARLY_STEPS[costs.index(max(costs))] + 1
    usual = f"median {statistics.median(costs):,.0f} µs a step, mean {statistics.mean(costs):,.0f}"
    print(f"  {model:<14}{usual}, and {max(costs):,.0f} at step {number}")


def main() -> int:
    with sink.endpoint() as url:
        for what in "parts", *LARGE_MODELS:
            command, environment = sink.instrumented(url, [__file__, what])
            subprocess.run(command, env=environment, check=True)
    return 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            sys.exit(main())
        case ["parts"]:
            by_part()
        case [model]:
            by_step(model)
