"""CPU time added to a trainer's tiny step, by otel-train and by that trainer's TensorBoard logging on every step.

The method is that of overhead.py. Exits with 1 if ours adds the more for any trainer.
"""

import argparse
import statistics
import sys
from pathlib import Path

import sink
from overhead import measure, spread

TRAINERS = ["lightning", "transformers", "keras-tensorflow", "keras-jax", "keras-torch"]
OFF = {"OTEL_SDK_DISABLED": "true"}
VARIANTS = {"bare": OFF, "tensorboard": OFF, "otel-train": {"OTEL_TRAIN_STALL_TIMEOUT": "1h"}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=TRAINERS)
    parser.add_argument("--repeats", type=int, default=3, help="fresh sets of processes")
    options = parser.parse_args()
    script, missed = Path(__file__).with_name("tiny_fit.py"), False
    print(f"CPU time a step in µs, median (range) of {options.repeats} sets of processes")
    with sink.endpoint() as url:
        for trainer in options.trainers:
            results = [measure(url, script, VARIANTS, trainer, 1200, 15, 100) for _ in range(options.repeats)]
            theirs, ours = ([each[name] - each["bare"] for each in results] for name in ("tensorboard", "otel-train"))
            bare = spread([each["bare"] for each in results], 0)
            print(f"  {trainer}: bare {bare}, TensorBoard adds {spread(theirs, 0)}, otel-train adds {spread(ours, 0)}")
            missed = missed or statistics.median(ours) >= statistics.median(theirs)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
