"""Keeps a released commit's public surface, and records that it writes: `make keep-release COMMIT=...`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SETTINGS = {
    "OTEL_TRAIN_PRICE_PER_HOUR": "2",
    "OTEL_TRAIN_PEAK_FLOPS": "1G",
    "OTEL_TRAIN_TOTAL_STEPS": "30",
    **{f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")},
}
DESCRIBE = """
import pathlib, sys, surface
root, kept = map(pathlib.Path, sys.argv[1:])
facts = surface.all_but_callbacks(root, kept / "records").union(*map(surface.callback, surface.WITH_A_CALLBACK))
(kept / "surface.txt").write_text("".join(f"{fact}\\n" for fact in sorted(facts)))
"""


def keep(commit, work):
    kept, source, installed = HERE / "releases" / commit, work / "source", work / "installed"
    subprocess.run(["git", "clone", "-q", HERE.parents[1], source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "-q", commit], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, source], check=True
    )
    variables = {**os.environ, **SETTINGS, "PYTHONPATH": os.pathsep.join([str(installed), str(HERE)])}
    shutil.copy(HERE / "training.py", work / "train.py")
    for ending in "complete", "killed", "diverged", "ranks":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
        instrument = Path(sys.executable).with_name("opentelemetry-instrument")
        command = [instrument, sys.executable, *launcher * (ending == "ranks"), "train.py", ending]
        named = {"OTEL_TRAIN_RUN_ID": ending, "OTEL_TRAIN_RUN_NAME": ending}
        subprocess.run(command, cwd=work, env=variables | named, check=ending != "killed")
    shutil.copytree(work / ".otel-train", kept / "records", ignore=shutil.ignore_patterns(".gitignore"))
    subprocess.run([sys.executable, "-c", DESCRIBE, source, kept], cwd=work, env=variables, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        keep(sys.argv[1], Path(folder))
