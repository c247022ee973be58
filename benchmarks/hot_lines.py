"""How far the shares in `hot_lines` are from the script's own timing. Exits with 1 if one is over 10 points off."""

import argparse
import sys
from collections import Counter

from slowed.staging import staged, warm_server

LIMIT = 0.1
CASES = {
    "sleep of 60 ms": {"work": [["sleeps", 0.06]], "model": 0.02},
    "sleep of 2 ms": {"work": [["sleeps", 0.002]], "model": 0.002},
    "Python loop of 60 ms": {"work": [["loops", 0.06]], "model": 0.02},
    "Python loop of 8 ms": {"work": [["loops", 0.008]], "model": 0.008},
    "Python loop of 3 ms": {"work": [["loops", 0.003]], "model": 0.003},
    "native call of 100 ms": {"work": [["one_call", 0.1]], "model": 0.1},
    "native call of 10 ms": {"work": [["one_call", 0.01]], "model": 0.01},
    "loop, then sleep": {"work": [["loops", 0.015], ["sleeps", 0.015]], "model": 0.01},
    "two loops of 10 ms": {"work": [["loops", 0.01], ["loops_too", 0.01]], "model": 0.01},
    "worker: sleep and loop": {"work": [["sleeps", 0.04], ["loops", 0.02]], "model": 0.01, "workers": True},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    options, server, worst = parser.parse_args(), warm_server(), 0.0
    for name, plan in CASES.items():
        true, report = staged("lines.py", plan | {"seconds": options.seconds}, server)
        given: Counter[str] = Counter()
        for line in report["hot_lines"]:
            given[line["function"]] += line["share"]
        error = max(abs(given[each] - true.get(each, 0.0)) for each in {*given, *true})
        shares = ", ".join(f"{each} {given[each]:.2f} for {true.get(each, 0):.2f}" for each in {**true, **given})
        print(f"{name:<24}{error * 100:5.1f} points off: {shares}", flush=True)
        worst = max(worst, error)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
