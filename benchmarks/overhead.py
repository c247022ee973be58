"""CPU time added to a tiny training step, by otel-train and by a hand-written span with four metric calls.

The three variants are processes that take turns, so a change in the machine's speed hits all alike. Each reports
its process CPU time, which includes its background threads. Exits with 1 if the target is missed.
"""

import argparse
import statistics
import sys
from pathlib import Path

import sink

TARGET = 0.25
WARM_UP_STEPS = 3000
HOOKS_OFF = {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "torch"}
VARIANTS = {"bare": HOOKS_OFF, "by hand": HOOKS_OFF, "otel-train": {}}


def cpu_after(process, steps: int) -> float:
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure(
    url: str, script: Path, variants: dict, argument: str, warm_up: int, turns: int, steps: int
) -> dict[str, float]:
    """Microseconds a step for each variant, from one fresh set of processes."""
    processes = {
        name: sink.launch(url, [str(script), name, argument], **variables) for name, variables in variants.items()
    }
    for process in processes.values():
        cpu_after(process, warm_up)
    before = {name: cpu_after(process, 0) for name, process in processes.items()}
    for _ in range(turns):
        for process in processes.values():
            cpu_after(process, steps)
    used = {name: cpu_after(process, 0) - before[name] for name, process in processes.items()}
    for process in processes.values():
        process.communicate()
    return {name: seconds / (turns * steps) * 1e6 for name, seconds in used.items()}


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="fresh sets of processes")
    # Longer turns let the machine's speed drift. Shorter ones cost a span each: the wait makes a slow step.
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--steps", type=int, default=200, help="steps in one turn")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with sink.endpoint() as url:
        script, lengths = Path(__file__).with_name("tiny_step.py"), (WARM_UP_STEPS, options.turns, options.steps)
        results = [measure(url, script, VARIANTS, options.device, *lengths) for _ in range(options.repeats)]

    added = {name: [result[name] - result["bare"] for result in results] for name in ("by hand", "otel-train")}
    ratios = [ours / theirs for ours, theirs in zip(added["otel-train"], added["by hand"], strict=True)]
    print(f"CPU time a step, median (range) of {options.repeats} sets of processes")
    print(f"  bare step, µs          {spread([result['bare'] for result in results], 0)}")
    print(f"  added by hand, µs      {spread(added['by hand'], 0)}")
    print(f"  added by otel-train    {spread(added['otel-train'], 0)}")
    print(f"  ratio                  {spread(ratios, 2)}; the target is {TARGET} at most")
    return int(statistics.median(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
