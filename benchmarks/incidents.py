"""How often the report names the right kind of incident and the right ranks. Exits with 1 if a target is missed.

Each job has 2 to 4 real gloo ranks and the default settings. A seed fixes its plan; its timing is the machine's.
The report is read every second while the job runs, and again after its end.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import sink

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
from support.fake_job import write_big_job  # noqa: E402
from support.incident_job import PHASES, Plan, right_verdict  # noqa: E402
from support.launchers import NO_EXPORT  # noqa: E402

MIN_RIGHT, MANY_RANKS, MAX_SECONDS = 0.95, 1024, 10.0
FAULTS = {  # and how often each is drawn
    "slow": 12,
    "hang": 5,
    "hang_in_setup": 2,
    "hang_after_loop": 2,
    "freeze": 1,
    "hold_gil": 1,
    "run_out": 2,
    "extra_barrier": 1,
    "leave": 1,
    "kill": 2,
    "segfault": 2,
    "raise": 2,
    "raise_in_setup": 1,
    "bypass": 1,
    "never_sync": 1,
    "own_rate": 1,
}
OF_THE_WHOLE_JOB = "bypass", "never_sync"
NEEDS_A_MAJORITY = "extra_barrier", "own_rate"


def machine(draw: random.Random) -> dict:
    is_busy = draw.random() < 1 / 3
    return {"neighbours": is_busy * len(os.sched_getaffinity(0)), "jitter": draw.choice([0, 0, 0.5])}


def incident(seed: int) -> Plan:
    draw = random.Random(seed)
    (fault,) = draw.choices(list(FAULTS), list(FAULTS.values()))
    ranks = draw.randint(3 if fault in NEEDS_A_MAJORITY else 2, 4)
    two_at_once = fault in ("slow", "hang") and ranks > 2 and draw.random() < 0.25
    step = draw.randint(12, 30)
    for_a_while = fault == "slow" and draw.random() < 0.3
    return Plan(
        fault,
        ranks,
        layout="ddp" if fault in (*OF_THE_WHOLE_JOB, "own_rate") else draw.choice(["ddp", "fsdp"]),
        culprits=tuple(draw.sample(range(ranks), 0 if fault in OF_THE_WHOLE_JOB else 1 + two_at_once)),
        phase=draw.choice(PHASES) if fault in ("slow", "hang", "raise") else None,
        step=step + 60 * for_a_while,
        last_step=step + 120 if for_a_while else None,
        steps=240 if for_a_while else 90,
        slowdown=0.2 * math.exp(draw.random() ** 2 * math.log(15)),  # 20% to 300%, and half of them under 40%
        ended_by=draw.choice(["SIGTERM", "SIGKILL"]),
        **machine(draw),
    )


def healthy_job(seed: int) -> Plan:
    draw = random.Random(f"healthy {seed}")
    fault = draw.choice(["none", "none", "none", "long_save", "long_evaluation"])
    layout = draw.choice(["ddp", "fsdp", "pipeline"] if fault == "none" else ["ddp", "fsdp"])
    return Plan(fault, draw.randint(2, 4), layout, step=draw.randint(12, 30), steps=90, **machine(draw))


def outcomes(plans: list[Plan]):
    command, environment = sink.instrumented("", [str(TESTS / "support" / "incident_launcher.py")])
    environment |= {**NO_EXPORT, "PYTHONPATH": str(TESTS)}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as launcher:
        for plan in plans:
            print(json.dumps(plan._asdict()), file=launcher.stdin, flush=True)
            yield plan, json.loads(launcher.stdout.readline())


def score(incidents: list[Plan], healthy: list[Plan]) -> bool:
    table, counts = Counter(), Counter()
    for plan, outcome in outcomes(incidents + healthy):
        right = right_verdict(plan)
        verdict = outcome["report"]["verdict"] if outcome["report"] else {"kind": "no report"}
        is_right = all(verdict.get(key) == right[key] for key in ("kind", "ranks"))
        marks = {
            "right": is_right and right["kind"] != "healthy",
            "wrong phase": is_right and verdict["phase"] != right["phase"],
            "innocent": bool(set(outcome["ever_named"]) - set(plan.culprits)),
            "false finding": right["kind"] == "healthy" and bool(outcome["ever_found"] or not is_right),
        }
        counts.update(marks, busy=bool(plan.neighbours))
        table[
            right["kind"], verdict["kind"] + ", other ranks" * (verdict["kind"] == right["kind"] and not is_right)
        ] += 1
        if not is_right or any(marks[mark] for mark in ("wrong phase", "innocent", "false finding")):
            seen = verdict.get("headline"), verdict.get("evidence"), outcome["ever_named"], outcome["ever_found"]
            print(f"  {plan}: {seen}", flush=True)
    rows = sorted({right for right, _ in table})
    columns = rows + sorted({said for _, said in table} - set(rows))
    print("\n| Staged, and reported | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for row in rows:
        print(f"| {row} | " + " | ".join(str(table[row, column] or "") for column in columns) + " |")
    print(
        f"\n  right kind and ranks: {counts['right']} of {len(incidents)}; {counts['wrong phase']} with another phase"
    )
    print(f"  jobs in which an innocent rank was ever named: {counts['innocent']}")
    print(f"  healthy jobs that ever had a finding: {counts['false finding']} of {len(healthy)}")
    print(f"  jobs beside a busy process for each core: {counts['busy']}")
    return counts["right"] >= MIN_RIGHT * len(incidents) and not (counts["innocent"] or counts["false finding"])


def big_report_is_quick() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        size = write_big_job(Path(folder), MANY_RANKS, steps=3600, slow=300, hung=777)
        began = time.perf_counter()
        text = subprocess.check_output([sys.executable, "-m", "otel_train", "report", "--json", folder])
        seconds, found = time.perf_counter() - began, json.loads(text)
    print(f"  an hour of {MANY_RANKS:,} simulated ranks, {size / 1e6:.0f} MB: {seconds:.1f} s")
    print("".join(f"    {group['text']}\n" for group in found["rank_groups"]), end="")
    named = {each["kind"]: each["ranks"] for each in (found["verdict"], *found["findings"])}
    return seconds < MAX_SECONDS and (named["stalled"], named["straggler"]) == ([777], [300])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--incidents", type=int, default=100)
    parser.add_argument("--healthy", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    incidents = [incident(options.first_seed + number) for number in range(options.incidents)]
    healthy = [healthy_job(options.first_seed + number) for number in range(options.healthy)]
    return int(not all([big_report_is_quick(), score(incidents, healthy)]))


if __name__ == "__main__":
    sys.exit(main())
