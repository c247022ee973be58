"""Runs a job for each plan on stdin, and prints what the report said of it. A list of plans runs side by side.

Start it under `opentelemetry-instrument`, with `tests` on the `PYTHONPATH`.
The ranks are forked, so PyTorch is imported once for all jobs. As under torchrun, one rank's failure ends the rest.
"""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  # an optimizer would import it in each rank
from support.fake_record import command
from support.incident_job import HANGS, Plan, train

LONGEST_SECONDS, POLL_SECONDS, GRACE_SECONDS = 120, 1.0, 4
APART_SECONDS = 1.0  # so that their starts do not starve each other
HANG_VERDICTS = "stalled", "desynchronized"
BUSY = "import os\nwhile os.getppid() == {}: pass"


def rank_main(plan, rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": plan.ranks, "LOCAL_WORLD_SIZE": plan.ranks}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    if plan.fault == "hang_before_joining":  # a forked rank has no launcher's id
        meeting["OTEL_TRAIN_RUN_ID"] = plan.name or "joining"
    meeting |= {"OTEL_TRAIN_RUN_NAME": plan.name or "", "OTEL_TRAIN_PROMETHEUS_PORT": plan.port or ""}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    with open(f"stderr-{rank}", "w") as file:
        os.dup2(file.fileno(), 2)
    train(plan, rank)


def report():
    text, _ = command("report", "--json", code=(0, 2))
    return json.loads(text) if text else None


def fault_time():
    return Path("fault").stat().st_mtime if Path("fault").exists() else None


def stop(ranks, first_signal):
    for number in first_signal, signal.SIGKILL:
        for rank in ranks:
            if rank.is_alive():
                os.kill(rank.pid, number)
        deadline = time.monotonic() + GRACE_SECONDS + float(os.environ.get("OTEL_TRAIN_EXIT_TIMEOUT", 0))
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))


def run(plan):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forked = multiprocessing.get_context("fork")
    ranks = [forked.Process(target=rank_main, args=(plan, rank, port)) for rank in range(plan.ranks)]
    for rank in ranks:
        rank.start()
    live, deadline = [], time.monotonic() + LONGEST_SECONDS + (plan.lasts or 0)
    while (alive := [rank for rank in ranks if rank.exitcode is None]) and not any(rank.exitcode for rank in ranks):
        if not multiprocessing.connection.wait([rank.sentinel for rank in alive], POLL_SECONDS):
            live += filter(None, [None if plan.lasts else report()])
        if plan.lasts and (began := fault_time()) and time.time() > began + plan.lasts:
            break
        is_found = len(live) > 1 and all(each["verdict"]["kind"] in HANG_VERDICTS for each in live[-2:])
        if (plan.fault in HANGS and is_found) or time.monotonic() > deadline:
            break
    stop(ranks, getattr(signal, plan.ended_by) if plan.fault in HANGS else signal.SIGTERM)
    findings = [each for found in [*live, report()] if found for each in (found["verdict"], *found["findings"])]
    return {
        "report": report(),
        "fault_at": fault_time(),
        "live": live[-1]["verdict"] if live else None,
        # A rank that other processes keep from the CPU is rightly said to be starved, but is the culprit of nothing.
        "ever_named": sorted({rank for each in findings if each["kind"] != "cpu_starved" for rank in each["ranks"]}),
        "ever_found": sorted({each["kind"] for each in findings} - {"healthy", "unknown"}),
        "stderr": [Path(f"stderr-{rank}").read_text() for rank in range(plan.ranks)],
    }


def run_in_a_folder(plan):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chdir(folder)
        os.environ["OTEL_TRAIN_DIR"] = os.path.join(folder, "records")
        for _ in range(plan.neighbours):
            neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-I", "-c", BUSY.format(os.getpid())]))
            stack.callback(neighbour.kill)
        return run(plan)


def side_by_side(plans):
    forked = multiprocessing.get_context("fork")
    pipes, launchers = [forked.Pipe(duplex=False) for _ in plans], []
    for plan, (_, end) in zip(plans, pipes, strict=True):
        launchers.append(forked.Process(target=lambda plan=plan, end=end: end.send(run_in_a_folder(plan))))
        launchers[-1].start()
        time.sleep(APART_SECONDS)
    return [end.recv() for end, _ in pipes]


def main():
    for line in iter(sys.stdin.readline, ""):
        given = json.loads(line)
        is_list = isinstance(given, list)
        outcome = side_by_side([Plan(**each) for each in given]) if is_list else run_in_a_folder(Plan(**given))
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main()
