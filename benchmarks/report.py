"""The size of a week's record, and the time and memory of a report on a day of many ranks. Exits with 1 past a limit.

The records are those of a run on a fake clock that has more of everything than a record may hold.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

RANKS = 64
MAX_WEEK_BYTES, MAX_SECONDS, MAX_BYTES = 50e6, 5.0, 500e6
MAX_SECONDS_FOR_MANY_RANKS = 30.0
MAX_GROWTH = 11.0  # for ten times the input, with a tenth for noise


def write_rank(folder: Path, days: float) -> Path:
    from support.long_run import write_long_run

    write_long_run(folder, days)
    return next(folder.glob("*/rank-0.jsonl"))


def copy_for_ranks(first: Path, folder: Path, ranks: int) -> int:
    header, _, rest = first.read_bytes().partition(b"\n")
    folder.mkdir(parents=True)
    for rank in range(ranks):
        own = header.replace(b'"rank": 0, "world_size": 1', b'"rank": %d, "world_size": %d' % (rank, ranks))
        (folder / f"rank-{rank}.jsonl").write_bytes(own + b"\n" + rest)
    return ranks * len(rest)


def measure(folder: Path, *flags: str) -> tuple[float, float]:
    """The seconds, and the most memory that it and its worker processes held at once."""
    began, held = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "otel_train", "report", folder, *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            held = max(held, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - began, held


def main() -> int:
    results = []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        week = write_rank(root / "week", 7).stat().st_size
        print(f"  a week of one rank: {week / 1e6:.1f} MB; the limit is {MAX_WEEK_BYTES / 1e6:.0f}")
        for title, days, ranks in ("a day", 1, RANKS), ("a day", 1, RANKS * 10), ("ten days", 10, RANKS):
            with tempfile.TemporaryDirectory() as copies:
                size = copy_for_ranks(write_rank(root / f"{days}-{ranks}", days), run := Path(copies, "run"), ranks)
                seconds, held = measure(run, "--html", str(root / "page.html"))
            results.append((seconds, held))
            print(f"  {title} of {ranks} ranks, {size / 1e6:,.0f} MB: {seconds:.1f} s, {held / 1e6:.0f} MB", flush=True)
    (seconds, held), *larger = results
    growth = max(max(each[0] / seconds, each[1] / held) for each in larger)
    print(f"  ten times the input costs at most {growth:.1f} times as much")
    many_seconds, many_held = larger[0]
    slow = seconds > MAX_SECONDS or many_seconds > MAX_SECONDS_FOR_MANY_RANKS
    return int(week > MAX_WEEK_BYTES or slow or max(held, many_held) > MAX_BYTES or growth > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
