"""How well a finding's `gain` foretells what its remedy saves, and whether a sound run gets a finding.

Each cause is staged at several sizes, and then again with the cause removed. Exits with 1 if a target is missed.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from slowed.staging import staged, warm_server

TOLERANCE, MIN_RIGHT = 0.25, 0.9


class Cause(NamedTuple):
    kind: str
    sizes: tuple[float, ...] = (0.25, 0.45, 0.7)
    ranks: int = 1
    computes: bool = False  # so it needs the machine to itself


CAUSES = {
    "slow_storage": Cause("input_bound", (0.4, 0.55, 0.75)),
    "slow_workers": Cause("input_bound", (0.4, 0.55, 0.75)),
    "slow_saves": Cause("checkpoint_bound"),
    "slow_rank": Cause("straggler", ranks=2),
    "uneven_batches": Cause("imbalanced", (0.25, 0.35, 0.5), 2),
    "uneven_loading": Cause("imbalanced", (0.2, 0.35, 0.5), 2),
    "unequal_stages": Cause("imbalanced", ranks=2),
    "slowdown": Cause("slowed_down", (0.3, 0.5, 0.7)),
    "garbage": Cause("gc_bound", computes=True),
    "shared_cpu": Cause("cpu_starved", (0.5, 0.67, 0.75), computes=True),
    "recompiling": Cause("compile_bound", computes=True),
}


def findings_of(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in (report["verdict"], *report["findings"]) if each["kind"] != "healthy"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cause", nargs="+", choices=CAUSES, default=list(CAUSES))
    parser.add_argument("--seed", type=int, default=100)
    options, server = parser.parse_args(), warm_server()

    def tried(case: tuple[str, float]) -> tuple[bool, bool]:
        """Whether the gain was foretold, and whether the run without the cause had no finding."""
        (name, size), cause = case, CAUSES[case[0]]
        plans = ({"cause": name, "size": size, "fixed": fixed, "seed": options.seed} for fixed in (False, True))
        (slow, report), (quick, sound) = (staged("causes.py", plan, server, cause.ranks) for plan in plans)
        found, false = findings_of(report), [each["headline"] for each in findings_of(sound)]
        measured, foretold = 1 - quick / slow, found[0]["gain"] if found and found[0]["kind"] == cause.kind else None
        is_right = foretold is not None and abs(foretold - measured) <= TOLERANCE * measured
        said = f"{name:<16} saved {measured:.2f}, foretold {'nothing' if foretold is None else f'{foretold:.2f}'}"
        print(said, *[each["kind"] for each in found], *["MISSED"] * (not is_right), *false, flush=True)
        return is_right, not false

    cases = [(name, size) for name in options.cause for size in CAUSES[name].sizes]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(tried, [case for case in cases if not CAUSES[case[0]].computes]))
    results += [tried(case) for case in cases if CAUSES[case[0]].computes]
    right, clear = map(sum, zip(*results, strict=True))
    print(f"Within a quarter of the gain: {right} of {len(cases)}. Sound runs with a finding: {len(cases) - clear}")
    return int(right < MIN_RIGHT * len(cases) or clear < len(cases))


if __name__ == "__main__":
    sys.exit(main())
