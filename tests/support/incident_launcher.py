"""Runs a job for each plan on stdin, and prints what the report said of it. A list of plans runs side by side.

Start it under `opentelemetry-instrument`, with `tests` on the `PYTHONPATH`.
The ranks are forked, so PyTorch is imported once for all jobs. No process outlives the one that started it.

With `--pool LAYOUT...`, each line is `[plan, folder]`, and its job starts at once. The job's records stay in the
folder, and `outcome.json` appears there at its end. A file `stop` there ends the job early.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import math
import multiprocessing.connection
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  # an optimizer would import it in each rank
from support.fake_record import command
from support.incident_job import HANGS, TRAINERS, Plan, train

LONGEST_SECONDS, POLL_SECONDS, GRACE_SECONDS = 120, 1.0, 4
POOL_POLL_SECONDS = 2.0
OUTLIVES_SECONDS = 4  # that a hung rank is left to itself, once the watchdog has aborted all the others
APART_SECONDS = 1.0  # so that their starts do not starve each other
HANG_VERDICTS = "stalled", "desynchronized"
BUSY = "import os\nwhile os.getppid() == {}: pass"
IMPORTS = {**TRAINERS, "fsdp": "torch.distributed.fsdp", "pipeline": "torch.distributed.pipelining"}
PR_SET_PDEATHSIG = 1


def end_with_parent():
    """Which also ends a process that is stopped, or that holds the GIL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def forked(function, *arguments):
    def run_child():
        end_with_parent()
        function(*arguments)

    (process := multiprocessing.get_context("fork").Process(target=run_child)).start()
    return process


def import_for(layouts):
    for layout in IMPORTS.keys() & layouts:
        importlib.import_module(IMPORTS[layout])


def rank_main(plan, rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": plan.ranks, "LOCAL_WORLD_SIZE": plan.ranks}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    if plan.fault == "hang_before_joining":  # a forked rank has no launcher's id
        meeting["OTEL_TRAIN_RUN_ID"] = plan.name or "joining"
    meeting |= {"OTEL_TRAIN_RUN_NAME": plan.name or "", "OTEL_TRAIN_PROMETHEUS_PORT": plan.port or ""}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    with open(f"stderr-{rank}", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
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


def is_over(plan, ranks, live, left_alone):
    failed = any(rank.exitcode for rank in ranks)
    if not any(rank.is_alive() for rank in ranks) or (failed and plan.stops_peers) or Path("stop").exists():
        return True
    if plan.lasts:
        return (began := fault_time()) is not None and time.time() > began + plan.lasts
    if plan.timeout and not plan.blocking_wait:
        return left_alone > OUTLIVES_SECONDS
    return plan.fault in HANGS and len(live) > 1 and all(each["verdict"]["kind"] in HANG_VERDICTS for each in live[-2:])


def run(plan, poll=None):
    """The report is read every `poll` seconds. By default, that of a job with `lasts` is read only at its end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [forked(rank_main, plan, rank, port) for rank in range(plan.ranks)]
    live, said, alone_since = [], {}, math.inf
    deadline = time.monotonic() + LONGEST_SECONDS + (plan.lasts or 0)

    def read():
        if found := report():
            for each in found["verdict"], *found["findings"]:
                said.setdefault((each["kind"], tuple(each["ranks"])), (time.time(), each["headline"]))
        return found

    while not is_over(plan, ranks, live, time.monotonic() - alone_since) and time.monotonic() < deadline:
        alive = {number: rank.sentinel for number, rank in enumerate(ranks) if rank.exitcode is None}
        if not alive.keys() - plan.culprits:
            alone_since = min(alone_since, time.monotonic())
        if not multiprocessing.connection.wait(alive.values(), poll or POLL_SECONDS) and (poll or not plan.lasts):
            live = [*live[-1:], *filter(None, [read()])]
    exit_codes, stopped_at = [rank.exitcode for rank in ranks], time.time()
    stop(ranks, getattr(signal, plan.ended_by) if plan.fault in HANGS else signal.SIGTERM)
    last = read()
    return {
        "report": last,
        "fault_at": fault_time(),
        "stopped_at": stopped_at,
        "exit_codes": exit_codes,  # None for a rank that the launcher had to stop
        "live": live[-1]["verdict"] if live else None,
        "said": [(at, kind, named, headline) for (kind, named), (at, headline) in said.items()],  # and when first
        # A rank that other processes keep from the CPU is rightly said to be starved, but is the culprit of nothing.
        "ever_named": sorted({rank for kind, named in said if kind != "cpu_starved" for rank in named}),
        "ever_found": sorted({kind for kind, _ in said} - {"healthy", "unknown"}),
        "stderr": [Path(f"stderr-{rank}").read_text() for rank in range(plan.ranks)],
    }


def run_in_a_folder(plan, kept=None, poll=None):
    with contextlib.ExitStack() as stack:
        folder = kept or stack.enter_context(tempfile.TemporaryDirectory())
        os.chdir(folder)
        stack.callback(os.chdir, "/")
        os.environ["OTEL_TRAIN_DIR"] = os.path.join(folder, "records")
        for _ in range(plan.neighbours):
            neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-I", "-c", BUSY.format(os.getpid())]))
            stack.callback(neighbour.kill)
        return run(plan, poll)


def side_by_side(plans):
    pipes = [multiprocessing.Pipe(duplex=False) for _ in plans]
    for plan, (_, end) in zip(plans, pipes, strict=True):
        forked(lambda plan=plan, end=end: end.send(run_in_a_folder(plan)))
        time.sleep(APART_SECONDS)
    return [end.recv() for end, _ in pipes]


def run_in_the_pool(plan, folder):
    os.setsid()
    try:
        outcome = run_in_a_folder(plan, folder, POOL_POLL_SECONDS)
    except Exception:
        outcome = {"error": traceback.format_exc()}
    times = os.times()
    outcome["cpu_seconds"] = {"launcher": sum(times[:2]), "ranks": sum(times[2:4])}
    Path(folder, "outcome.part").write_text(json.dumps(outcome))
    Path(folder, "outcome.part").rename(Path(folder, "outcome.json"))
    os.killpg(0, signal.SIGKILL)  # with whatever its ranks have started


def pool(layouts):
    import_for(layouts)
    gc.collect()
    gc.freeze()  # or each rank's first full collection would copy every page
    print("ready", flush=True)
    for line in iter(sys.stdin.readline, ""):
        plan, folder = json.loads(line)
        forked(run_in_the_pool, Plan(**plan), folder)
    for job in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):  # it has only just been forked, and has no group yet
            os.killpg(job.pid, signal.SIGKILL)
        job.kill()
    os._exit(0)  # at a usual exit, PyTorch's libraries would list the frozen objects as leaks


def main():
    if sys.argv[1:2] == ["--pool"]:
        pool(sys.argv[2:])
    for line in iter(sys.stdin.readline, ""):
        given = json.loads(line)
        plans = [Plan(**each) for each in (given if isinstance(given, list) else [given])]
        import_for([plan.layout for plan in plans])
        print(json.dumps(side_by_side(plans) if isinstance(given, list) else run_in_a_folder(*plans)), flush=True)


if __name__ == "__main__":
    main()
