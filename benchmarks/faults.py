"""Short trainings that meet signals, forks and collector outages at random moments. Exits with 1 on any failure.

A failure is a hang, an exit code other than the script's own, or a final state that is wrong or, with the collector
up by the end, missing. A seed fixes each run's plan; its timing is the machine's.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sink

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.receiver import Receiver

HANG_SECONDS = 20
SIGNALS = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP"]
OWN_ENDINGS = {"normal": (0, "completed"), "exception": (1, "failed"), "exit": (3, "failed")}
OUTAGES = ["down", "hung", "slow", "unavailable"]


def failure_of(seed: int) -> tuple[str | None, bool]:
    """What went wrong, if anything, and whether the collector was up at the end."""
    draw = random.Random(seed)
    ending, steps = draw.choice([*OWN_ENDINGS, "SIGTERM", *SIGNALS]), draw.randint(1, 1200)
    handled = ending == "SIGTERM" and draw.random() < 0.4
    kinds = ["bare", "worker", *["killed"] * (not handled)]  # a child inherits the handler, and would live on
    forks = {draw.randint(1, steps): draw.choice(kinds) for _ in range(draw.randint(0, 40))}
    plan = {"steps": steps, "forks": forks, "ending": ending, "handles_sigterm": handled}
    code, state = OWN_ENDINGS.get(ending) or (0 if handled else -getattr(signal, ending), "interrupted")
    outage, up_at_end = draw.choice(["up", *OUTAGES]), draw.random() < 0.8

    receiver = Receiver(draw.choice(["grpc", "http/protobuf"]))
    process = sink.launch(
        receiver.variables["OTEL_EXPORTER_OTLP_ENDPOINT"],
        [str(Path(__file__).with_name("faulty_training.py")), json.dumps(plan)],
        stderr=subprocess.PIPE,
        OTEL_EXPORTER_OTLP_PROTOCOL=receiver.protocol,
        OTEL_METRIC_EXPORT_INTERVAL=str(draw.choice([50, 500, 60_000])),
    )
    try:
        process.stdout.readline()
        # A step takes over a millisecond, so these three waits are over before the script's own end.
        waits = [draw.random() * steps / 3000 for _ in range(3)]
        time.sleep(waits[0])
        receiver.become(outage)
        time.sleep(waits[1])
        if up_at_end:
            receiver.become("up")
        time.sleep(waits[2])
        if ending in SIGNALS:
            process.send_signal(getattr(signal, ending))
        said = process.communicate(timeout=HANG_SECONDS)[1]
    except subprocess.TimeoutExpired:
        process.kill()
        return f"hang after {ending}", up_at_end
    finally:
        receiver.stop()

    seen, was_up = receiver.telemetry, up_at_end or outage == "up"
    states = [each["training.run.state"] for each in (*seen.named("run.end"), *seen.spans("training.run"))]
    states += [seen.state] if was_up and seen.all_points else []
    context = f"after {ending}, {receiver.protocol} {outage}: {said[-500:]!r}"
    if process.returncode != code:
        return f"exit code {process.returncode} {context}", was_up
    if set(states) - {state} or (was_up and len(states) < 3):
        return f"final states {states} {context}", was_up
    if was_up and ending in OWN_ENDINGS and seen.value("training.steps") != steps:
        return f"{seen.value('training.steps')} of {steps} steps {context}", was_up
    return None, was_up


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    counts = Counter()
    with ThreadPoolExecutor(2) as pool:
        for seed, (failure, was_up) in zip(seeds, pool.map(failure_of, seeds), strict=True):
            counts.update(failed=failure is not None, up=was_up)
            if failure:
                print(f"  seed {seed}: {failure}", flush=True)
    print(f"{counts['failed']} of {options.runs} runs failed; the collector was up at the end of {counts['up']}")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
