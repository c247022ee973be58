"""Short trainings that meet signals, forks and collector outages at random moments. Exits with 1 on any failure.

A failure is a hang, an exit code or weights other than the script's own, or a final state that is wrong or, with the
collector up by the end, missing. A seed fixes each run's plan; its timing is the machine's.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sink

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.receiver import Receiver, Telemetry

HANG_SECONDS = 30
SIGNALS = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP"]
OWN_ENDINGS = {"normal": (0, "completed"), "exception": (1, "failed"), "exit": (3, "failed")}
OUTAGES = ["down", "hung", "slow", "unavailable"]
PROTOCOLS, EXPORT_INTERVALS = ["grpc", "http/protobuf"], ["50", "500", "60000"]
RANKS_SCRIPT = str(Path(__file__).with_name("faulty_ranks.py"))
MOST_STEPS, COMPARED_STEPS = 100, 400  # of a PyTorch job: before an ending of its own, and before a signal's
JOBS_PER_LAUNCHER = 25


class Faults:
    """What one run meets."""

    def __init__(self, draw: random.Random) -> None:
        self.ending = draw.choice([*OWN_ENDINGS, "SIGTERM", *SIGNALS])
        self.handled = self.ending == "SIGTERM" and draw.random() < 0.4
        by_signal = self.ending in SIGNALS and (0 if self.handled else -getattr(signal, self.ending), "interrupted")
        self.code, self.state = by_signal or OWN_ENDINGS[self.ending]
        self.outage = draw.choice(["up", *OUTAGES])
        self.up_at_end = draw.random() < 0.8 or self.outage == "up"
        self._shares = [draw.random() / 3 for _ in range(3)]

    def inflict(self, receiver: Receiver, seconds: float, send: Callable[[int], None]) -> None:
        """Within that time."""
        time.sleep(self._shares[0] * seconds)
        receiver.become(self.outage)
        time.sleep(self._shares[1] * seconds)
        if self.up_at_end:
            receiver.become("up")
        time.sleep(self._shares[2] * seconds)
        if self.ending in SIGNALS:
            send(getattr(signal, self.ending))

    def wrongly_exported(self, seen: Telemetry, state: str, steps: int | None) -> str | None:
        states = [each["training.run.state"] for each in (*seen.named("run.end"), *seen.spans("training.run"))]
        states += [seen.state] if self.up_at_end and seen.all_points else []
        if set(states) - {state} or (self.up_at_end and len(states) < 3):
            return f"final states {states}"
        if self.up_at_end and steps is not None and seen.value("training.steps") != steps:
            return f"{seen.value('training.steps')} of {steps} steps"
        return None


Outcome = tuple[int, Faults, str | None]  # the seed, and what went wrong if anything


def marked_run(seed: int) -> list[Outcome]:
    draw = random.Random(seed)
    faults, steps, receiver = Faults(draw), draw.randint(1, 1200), Receiver(draw.choice(PROTOCOLS))
    kinds = ["bare", "worker", *["killed"] * (not faults.handled)]  # a child inherits the handler, and would live on
    forks = {draw.randint(1, steps): draw.choice(kinds) for _ in range(draw.randint(0, 40))}
    plan = {"steps": steps, "forks": forks, "ending": faults.ending, "handles_sigterm": faults.handled}
    arguments = [str(Path(__file__).with_name("faulty_training.py")), json.dumps(plan)]
    variables = {**receiver.variables, "OTEL_METRIC_EXPORT_INTERVAL": draw.choice(EXPORT_INTERVALS)}
    process = sink.launch("", arguments, stderr=subprocess.PIPE, **variables)
    try:
        process.stdout.readline()
        faults.inflict(receiver, steps / 1000, process.send_signal)  # a step takes over a millisecond
        said = process.communicate(timeout=HANG_SECONDS)[1]
    except subprocess.TimeoutExpired:
        process.kill()
        return [(seed, faults, "a hang")]
    finally:
        receiver.stop()
    if process.returncode != faults.code:
        return [(seed, faults, f"exit code {process.returncode}: {said[-500:]!r}")]
    counted = steps if faults.ending in OWN_ENDINGS else None
    return [(seed, faults, faults.wrongly_exported(receiver.telemetry, faults.state, counted))]


@contextlib.contextmanager
def job(launcher: subprocess.Popen, plan: dict) -> Iterator[tuple[Path, list[int]]]:
    """Its folder and its ranks' process ids. One that hangs is killed."""

    def kill() -> None:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank, signal.SIGKILL)

    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([folder, plan]), file=launcher.stdin, flush=True)
        ranks = json.loads(launcher.stdout.readline())
        (timer := threading.Timer(HANG_SECONDS, kill)).start()
        yield Path(folder), ranks
        timer.cancel()
        kill()  # workers that have outlived their rank


def weights(folder: Path, rank: int) -> list[str]:
    return path.read_text().split() if (path := folder / f"weights-{rank}").exists() else []


@functools.cache
def uninstrumented_weights(workers: int, persistent: bool) -> list[str]:
    plan = {"steps": COMPARED_STEPS, "workers": workers, "persistent": persistent, "ending": "normal"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, RANKS_SCRIPT], env=sink.PLAIN_ENVIRONMENT, **pipes) as launcher,
        job(launcher, {**plan, "culprit": 0, "handles": False}) as (folder, _),
    ):
        assert json.loads(launcher.stdout.readline()) == [0, 0]
        return weights(folder, 0)


def pytorch_run(seed: int, launcher: subprocess.Popen, receiver: Receiver) -> Outcome:
    """One rank meets the ending, and the other then fails in its next collective, unless they stop together."""
    draw = random.Random(f"pytorch {seed}")
    faults, steps, culprit = Faults(draw), draw.randint(1, MOST_STEPS), draw.randrange(2)
    loader = {"workers": draw.randint(1, 2), "persistent": draw.random() < 0.5}
    send = os.kill if faults.handled or draw.random() < 0.5 else os.killpg
    plan = {"steps": steps, "ending": faults.ending, "culprit": culprit, "handles": faults.handled, **loader}
    right_weights = uninstrumented_weights(**loader)
    receiver.become("up")
    with job(launcher, plan) as (folder, ranks):
        deadline = time.monotonic() + HANG_SECONDS
        while not (weights(folder, 0) and weights(folder, 1)) and time.monotonic() < deadline:
            time.sleep(0.005)
        seconds = steps / 1000 if faults.ending in OWN_ENDINGS else 1
        faults.inflict(receiver, seconds, functools.partial(send, ranks[culprit]))
        codes = json.loads(launcher.stdout.readline())
        peers_end = OWN_ENDINGS["exception" if faults.code else "normal"]
        for rank in range(len(ranks)):
            code, state = (faults.code, faults.state) if rank == culprit else peers_end
            records, own_weights = list(folder.glob(f"records/*/rank-{rank}.jsonl")), weights(folder, rank)
            end = json.loads(records[0].read_text().splitlines()[-1]) if len(records) == 1 else None
            if codes[rank] != code:
                wrong = "a hang" if codes[rank] == -signal.SIGKILL else f"exit code {codes[rank]}"
            elif own_weights[:COMPARED_STEPS] != right_weights[: len(own_weights)]:
                wrong = "other weights"
            elif not isinstance(end, dict) or end.get("state") != state:
                wrong = f"the record ends in {end}"
            else:
                seen = receiver.telemetry.where("training.run.id", records[0].parent.name).where("training.rank", rank)
                wrong = faults.wrongly_exported(seen, state, steps if faults.ending in OWN_ENDINGS else None)
            if wrong:
                said = (folder / f"stderr-{rank}").read_text()[-500:]
                return seed, faults, f"rank {rank}: {wrong}, with {plan}, {send.__name__}: {said!r}"
    return seed, faults, None


def pytorch_runs(seeds: range) -> list[Outcome]:
    """Their ranks are forked from one launcher, and so share its endpoint."""
    draw = random.Random(seeds[0])
    receiver = Receiver(draw.choice(PROTOCOLS))
    variables = {**receiver.variables, "OTEL_METRIC_EXPORT_INTERVAL": draw.choice(EXPORT_INTERVALS)}
    with sink.launch("", [RANKS_SCRIPT], **variables) as launcher:
        outcomes = [pytorch_run(seed, launcher, receiver) for seed in seeds]
    receiver.stop()
    return outcomes


def failures(title: str, batches: Iterator[list[Outcome]]) -> int:
    counts = Counter()
    for seed, faults, failure in (outcome for batch in batches for outcome in batch):
        counts.update(runs=1, failed=failure is not None, up=faults.up_at_end)
        if failure:
            print(f"  seed {seed}, {faults.ending}, collector {faults.outage}: {failure}", flush=True)
    print(f"{title}: {counts['failed']} of {counts['runs']} failed; the collector was up at the end of {counts['up']}")
    return counts["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="that mark their own steps")
    parser.add_argument("--pytorch-runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2)
    options = parser.parse_args()
    marked, plain = (range(options.first_seed, options.first_seed + n) for n in (options.runs, options.pytorch_runs))
    batches = [plain[at : at + JOBS_PER_LAUNCHER] for at in range(0, len(plain), JOBS_PER_LAUNCHER)]
    with ThreadPoolExecutor(options.at_once) as pool:
        failed = failures("The explicit API", pool.map(marked_run, marked))
        failed += failures("Unedited PyTorch", pool.map(pytorch_runs, batches))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
