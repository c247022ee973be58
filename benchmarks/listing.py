"""Times `otel-train list` on a sweep of 1,000 runs. Exits with 1 at 2 s."""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.fake_record import FakeRank

from otel_train._internal.core.facts import Script

RUNS, KINDS, STEPS, OPTIONS = 1000, 10, 1800, 150
LIMIT_SECONDS = 2.0
COMMANDS = [], ["--metric", "val/acc", "--where", "lr<0.5"], ["--json"], ["--csv"], ["--metric", "loss"]


def write_sweep(records: Path) -> None:
    """Half an hour each. Most are copies, with an id of their own."""
    chance = random.Random(0).random
    for kind in range(KINDS):
        fake = FakeRank(records, id=f"trial-{kind:04}", price_per_hour=2.49)
        fake.run.script = Script({"lr": chance(), "seed": kind, **{f"option_{n}": n for n in range(OPTIONS)}})
        for _ in range(STEPS // 60):
            fake.train(60, loss=1 + chance()).log({"val/loss": chance(), "val/acc": chance()}).checkpoint()
        text = fake.end().path.read_text()
        for copy in range(kind + KINDS, RUNS, KINDS):
            (folder := records / f"trial-{copy:04}").mkdir()
            (folder / "rank-0.jsonl").write_text(text.replace(f"trial-{kind:04}", folder.name, 1))
    print(f"  {RUNS:,} records of {len(text) / 1e3:.0f} kB")


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(Path(folder))
        program, slowest = shutil.which("otel-train", path=Path(sys.executable).parent), 0.0
        for arguments in COMMANDS:
            seconds = []
            for _ in range(5):
                began = time.perf_counter()
                subprocess.run([program, "list", "--dir", folder, *arguments], check=True, capture_output=True)
                seconds.append(time.perf_counter() - began)
            slowest = max(slowest, median := statistics.median(seconds))
            print(f"  list {' '.join(arguments):<36}{median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    return int(slowest >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
