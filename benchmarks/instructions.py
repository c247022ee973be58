"""The instructions that otel-train adds to a step, on all threads, against a hand-written span. Needs valgrind and cc.

Callgrind counts them, so the figures repeat where times do not. `stepped_clock.c` makes each step last as long as it
does without callgrind, so that ticks and exports come as often. Exits with 1 if ours is over a quarter of the span's.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import sink

MAX_RATIO = 0.25
FIRST_STEPS = 150  # the first hundred each get a span, by design
EARLY, LATER, BRIEF = 1000, 2000, 26  # steps that are counted
LONG_STEP_SECONDS = 5.0  # two end each count, so that all the work for its steps is in it
SMALL = [("mlp", 0.0005), ("mlp", 0.003), ("mlp", 0.03), ("compiled", 0.0006), ("ddp", 0.0015)]
# Callgrind takes seconds for a step of these. So their hooks are counted briefly, and so is one look at their layers.
# The rest is taken from the MLP.
BRIEFLY = BRIEF, 1, 1, 1
LARGE = [("frozen-600", 0.008), ("resnet-50", 0.012), ("transformer", 0.042), ("lora", 0.042)]
BARE, BY_HAND, OURS = "bare", "by hand", "otel-train"


class Task(NamedTuple):
    variant: str
    model: str
    seconds: float  # of a step. With 0 the clock stands still, so that only the hooks are counted
    counts: tuple[int, ...]  # the steps in each


def count(task: Task) -> None:
    import tiny_step
    import torch

    clock = ctypes.CDLL(None)
    clock.move_to.argtypes = [ctypes.c_double]
    torch.manual_seed(0)
    os.chdir(tempfile.mkdtemp(dir="."))
    step = tiny_step.watched_step(task.variant, "cpu", task.model)

    def take(steps: int, seconds: float) -> None:
        for _ in range(steps):
            began = time.perf_counter()
            step()
            clock.move_to(began + seconds)

    def catch_up() -> None:
        """One long step brings on a report, and another the export of its spans."""
        for _ in range(2):
            clock.skip(ctypes.c_double(LONG_STEP_SECONDS))
            take(1, 0.0)

    def look_soon(is_wanted: bool) -> None:
        for known, watch in watches if is_wanted else ():
            watch.wants_extra = known.is_due = True

    take(FIRST_STEPS - 2, task.seconds or LARGE[-1][1])
    catch_up()
    probes = [each for each in gc.get_objects() if type(each).__name__ == "LearningProbe"]
    watches = [pair for probe in probes for run in probe._runs.values() for pair in run.watches.items()]
    for probe in () if task.seconds else probes:
        probe._look_soon = lambda _: None
    clock.begin_counting()
    if not task.seconds:
        take(BRIEF, 0.0)
        clock.write_count(b"hooks")
        catch_up()
        clock.write_count(b"unused")
        for looks in False, True:
            look_soon(looks and task.variant == OURS)
            take(2, 0.0)
            catch_up()
            clock.write_count(b"with a look" if looks else b"with none")
    for steps in task.counts if task.seconds else ():
        take(steps - 2, task.seconds)
        catch_up()
        clock.write_count(b"steps")


def serve(tasks: list[Task]) -> None:
    """Under callgrind, where importing PyTorch takes long. So each task has a forked process."""
    import tiny_step  # noqa: F401
    import torch._dynamo  # noqa: F401

    del os.environ["LD_PRELOAD"]
    for task in tasks:
        if not (child := os.fork()):
            os.setsid()
            try:
                count(task)
            except Exception:
                traceback.print_exc()
            os.killpg(0, signal.SIGKILL)  # an exit would wait on a clock that stands still
        os.waitpid(child, 0)
        dumps = [Path(f"counts.{child}.{at + 1}").read_text() for at in range(len(task.counts))]
        totals = [int(re.search(r"^summary: (\d+)", dump, re.MULTILINE)[1]) for dump in dumps]
        print(json.dumps([total / steps for total, steps in zip(totals, task.counts, strict=True)]), flush=True)


def counted(url: str, folder: Path, tasks: list[Task]) -> dict[Task, list[float]]:
    """Instructions a step, for each count of each task."""
    variables = {"OTEL_TRAIN_STALL_TIMEOUT": "1h"} if tasks[0].variant == OURS else sink.HOOKS_OFF
    variables = {**variables, "TORCHINDUCTOR_CPP_MARCH": ""}  # the default may use AVX-512, which valgrind can't run
    arguments = [str(Path(__file__).resolve()), "--serve", json.dumps(tasks)]
    (launcher, *python), environment = sink.instrumented(url, arguments, PYTHONHASHSEED="0", **variables)
    callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/counts.%p"]
    command = [launcher, "env", f"LD_PRELOAD={folder}/clock.so", *callgrind, *python]
    said = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    return dict(zip(tasks, map(json.loads, said.splitlines()), strict=True))


def steadily(variant: str, model: str, seconds: float) -> Task:
    """A bare step does not depend on its length, nor a hand-written span on the model."""
    if variant == BARE:
        return Task(variant, model, SMALL[0][1], (EARLY // 4,) * 2)
    return Task(variant, "mlp" if variant == BY_HAND else model, seconds, (EARLY, LATER))


def measure(chosen: list[tuple[str, float]]) -> dict[Task, list[float]]:
    small = [("mlp", seconds) if (model, seconds) in LARGE else (model, seconds) for model, seconds in chosen]
    brief = [model for model, seconds in chosen if (model, seconds) in LARGE]
    tasks = [
        steadily(BARE, "mlp", 0),
        *(steadily(variant, *each) for each in small for variant in (BARE, BY_HAND, OURS)),
    ]
    tasks += [Task(variant, model, 0, BRIEFLY) for model in brief + ["mlp"] * bool(brief) for variant in (BARE, OURS)]
    groups = [[task for task in dict.fromkeys(tasks) if (task.variant == OURS) is ours] for ours in (True, False)]
    with tempfile.TemporaryDirectory() as folder, sink.endpoint() as url, ThreadPoolExecutor() as threads:
        source = Path(__file__).with_name("stepped_clock.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/clock.so"], check=True)
        ours, others = threads.map(lambda group: counted(url, Path(folder), group), groups)
    return ours | others


def looks_apart(model: str, seconds: float) -> int:
    from models import MODELS

    from otel_train._internal.adapters.torch.learning import norms, updates

    weights = [each for each in MODELS[model]().parameters() if each.requires_grad]
    return updates.next_look(128, seconds, len(weights), norms.paid_after(weights))


def report(model: str, seconds: float, found: dict[Task, list[float]]) -> bool:
    def added(variant: str, name: str) -> list[float]:
        return [each - found[steadily(BARE, name, 0)][-1] for each in found[steadily(variant, name, seconds)]]

    def hooks(name: str) -> float:
        """With the looks at its layers, as often as they come from step 128 on."""
        own, _, with_none, with_one = found[Task(OURS, name, 0, BRIEFLY)]
        return own - found[Task(BARE, name, 0, BRIEFLY)][0] + (with_one - with_none) / looks_apart(name, seconds)

    if (model, seconds) in LARGE:
        ours = [each + hooks(model) - hooks("mlp") for each in added(OURS, "mlp")]
    else:
        ours = added(OURS, model)
    pairs = list(zip(ours, added(BY_HAND, "mlp"), strict=True))
    cells = "".join(f"{mine / 1000:12,.0f}{theirs / 1000:9,.0f}{mine / theirs:7.3f}" for mine, theirs in pairs)
    print(f"{model:<12}{seconds * 1000:5.1f} ms{cells}")
    return all(mine <= MAX_RATIO * theirs for mine, theirs in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=(models := list(dict(SMALL + LARGE))), default=models)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve([Task(*each) for each in json.loads(options.serve)])
        return 0
    found = measure(chosen := [each for each in SMALL + LARGE if each[0] in options.model])
    print("Thousands of instructions added to a step: ours, the hand-written span's, and the share")
    early_end = FIRST_STEPS + EARLY
    print(f"{'':<20}{f'steps {FIRST_STEPS + 1} to {early_end:,}':>28}{f'then to {early_end + LATER:,}':>28}")
    met = [report(*each, found) for each in chosen]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
