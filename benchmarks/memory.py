"""Resident memory of an instrumented training as its steps add up. Exits with 1 if it grows."""

import argparse
import sys
from pathlib import Path

import psutil
import sink
from overhead import cpu_after

ALLOWED_BYTES_PER_STEP = 8  # less than the smallest Python object, or a pointer to one


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="steps between two readings")
    parser.add_argument("--readings", type=int, default=6)
    options = parser.parse_args()
    resident = []
    with sink.endpoint() as url:
        process = sink.launch(url, [str(Path(__file__).with_name("tiny_step.py")), "otel-train"])
        for reading in range(1, options.readings + 1):
            cpu_after(process, options.steps)
            resident.append(psutil.Process(process.pid).memory_info().rss)
            print(f"  after {reading * options.steps:>9,} steps  {resident[-1] / 2**20:8.1f} MiB", flush=True)
        process.communicate()
    growth = (resident[-1] - resident[0]) / (options.steps * (options.readings - 1))
    print(f"  growth {growth:.1f} bytes a step; the limit is {ALLOWED_BYTES_PER_STEP}")
    return int(growth >= ALLOWED_BYTES_PER_STEP)


if __name__ == "__main__":
    sys.exit(main())
