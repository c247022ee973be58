"""Real gloo ranks under each launcher."""

import os
import signal
import socket
from operator import attrgetter

import pytest
from support.launchers import LOOPBACK, TORCHRUN

DDP = """
import os, sys, torch
from torch import distributed, nn

def train(before_step=lambda number: None, **group):
    distributed.init_process_group("gloo", **group)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(1, 6):
        before_step(number)
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
    distributed.destroy_process_group()
"""
NO_GROUP = "import otel_train; otel_train.traced_step(int)()"


def launches(telemetry):
    """The spans of each run's ranks, in order of rank."""
    found = {}
    for span in telemetry.spans("training.run"):
        found.setdefault(span["training.run.id"], []).append(span)
    return [sorted(spans, key=lambda span: span["training.rank"]) for spans in found.values()]


def column(spans, name):
    return [span.attributes.get(f"training.{name}") for span in spans]


def test_an_elastic_restart_is_a_new_run_with_the_same_name(start_script, receiver):
    script = """
def crash_once(number):
    if (number, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "1", "0"):
        raise ValueError
# The agent's store outlives the restart, and with it gloo's old addresses.
serves = os.environ["RANK"] == "0" and os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False"  # as in PyTorch 2.4
store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=serves)
fresh = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
train(crash_once, store=fresh, rank=int(os.environ["RANK"]), world_size=2)
"""
    running = start_script(DDP + script, launcher=[*TORCHRUN, "--max-restarts=1"], **LOOPBACK, **receiver.variables)
    running.communicate(timeout=200)
    first, second = launches(receiver.telemetry)
    assert (running.returncode, first[1]["training.run.state"], first[1]["error.type"]) == (0, "failed", "ValueError")
    assert (column(first, "steps"), column(second, "steps")) == ([2, 2], [5, 5])
    for restarts, spans in enumerate([first, second]):
        assert column(spans, "rank") == column(spans, "local_rank") == [0, 1]
        same = [column(spans, name) for name in ("world_size", "node_rank", "restart_count", "run.name")]
        assert same == [[2, 2], [0, 0], [restarts] * 2, ["train"] * 2]


def test_torchruns_ranks_share_an_id_with_no_process_group(start_script, receiver):
    for running in [start_script(NO_GROUP, launcher=TORCHRUN, **receiver.variables) for _ in range(2)]:
        assert "RUN_ID" not in running.outcome().stderr
    assert [column(spans, "rank") for spans in launches(receiver.telemetry)] == [[0, 1], [0, 1]]


def test_each_spawn_is_a_run_whose_ranks_add_up(run_script, receiver):
    script = """
def worker(rank, file):
    train(init_method=f"file://{os.path.abspath(file)}", rank=rank, world_size=2)
if __name__ == "__main__":
    for method in ("spawn", "fork"):
        torch.multiprocessing.start_processes(worker, [method], nprocs=2, start_method=method)
"""
    run_script(DDP + script, OTEL_TRAIN_EXIT_TIMEOUT="60", **LOOPBACK, **receiver.variables)
    spawned, forked = launches(receiver.telemetry)
    for spans in (spawned, forked):
        assert column(spans, "rank") == column(spans, "local_rank") == [0, 1]
        assert (sum(column(spans, "samples")), column(spans, "run.state")) == (40, ["completed"] * 2)


def test_each_mpirun_is_a_run(run_script, receiver, program):
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    for _ in range(2):
        run_script(NO_GROUP, before=mpirun, **receiver.variables)
    assert [column(spans, "local_rank") for spans in launches(receiver.telemetry)] == [[0, 1], [0, 1]]


def slurm(rank, launch):
    names = "PROCID STEP_NUM_TASKS LOCALID NODEID JOB_ID STEP_ID ARRAY_JOB_ID ARRAY_TASK_ID JOB_PARTITION JOB_ACCOUNT"
    values = [rank, 2, 0, rank, 77, launch, 70, 7, "gpu", "vision"]
    return {f"SLURM_{name}": str(value) for name, value in zip(names.split(), values, strict=True)}


def horovod(rank, launch):
    names = "RANK SIZE LOCAL_RANK CROSS_RANK GLOO_RENDEZVOUS_ADDR GLOO_RENDEZVOUS_PORT"
    values = [rank, 2, 0, rank, "127.0.0.1", 40_000 + launch]
    return {f"HOROVOD_{name}": str(value) for name, value in zip(names.split(), values, strict=True)}


@pytest.mark.parametrize("variables", [slurm, horovod])
def test_a_launchers_variables_give_each_rank_its_place_and_each_launch_an_id(start_script, receiver, variables):
    started = [start_script(NO_GROUP, **variables(n % 2, n // 2), **receiver.variables) for n in range(4)]
    assert not any("RUN_ID" in running.outcome().stderr for running in started)
    first, second = launches(receiver.telemetry)
    for spans in (first, second):
        places = [column(spans, name) for name in ("rank", "world_size", "local_rank", "node_rank")]
        assert places == [[0, 1], [2, 2], [0, 0], [0, 1]]
    job = [
        first[0].attributes.get(f"training.job.{name}")
        for name in ("id", "array.id", "array.task", "partition", "account")
    ]
    assert job == (["77", "70", 7, "gpu", "vision"] if variables is slurm else [None] * 5)


def test_a_rank_blocked_in_a_collective_says_that_it_waits_and_dies_on_sigterm(start_script, receiver):
    script = 'train(lambda number: number == 4 and os.environ["RANK"] == "1" and input())'
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    variables = {"OTEL_TRAIN_STALL_TIMEOUT": "3s", **group, **LOOPBACK, **receiver.variables}
    ranks = [start_script(DDP + script, RANK=str(rank), **variables) for rank in range(2)]

    def phases(seen, name):
        found = [each for each in seen.named(name) if each["training.step.number"] == 4]
        return {each["training.rank"]: each["training.phase.name"] for each in found}

    receiver.wait_for(lambda seen: phases(seen, "stall") and phases(seen, "peer_wait"))
    assert (phases(receiver.telemetry, "stall"), phases(receiver.telemetry, "peer_wait")) == (
        {1: "other"},
        {0: "backward"},
    )
    receiver.wait_for(lambda seen: (seen.where("training.rank", 0).value("training.peer_wait.current") or 0) > 3)
    receiver.wait_for(lambda seen: seen.where("training.rank", 1).value("training.peer_wait.current") == 0)
    for running in ranks:  # the collective can't end while rank 1 lives, so only the signal can end rank 0
        os.kill(running.pid, signal.SIGTERM)
        assert running.wait(60) == -signal.SIGTERM
    (spans,) = launches(receiver.telemetry)
    assert (column(spans, "run.state"), column(spans, "steps")) == (["interrupted"] * 2, [3, 3])


def test_loader_workers_of_every_kind_export_nothing_even_if_they_take_steps(run_script, receiver):
    script = """
        import time, torch, otel_train

        class Attacked(list):
            def __getitem__(self, index):
                x = torch.ones(2, requires_grad=True)
                x.sum().backward()
                torch.optim.SGD([x]).step()
                otel_train.log(index=index)
                time.sleep(0.1)  # so that a worker lives for several export intervals
                return x.detach()

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for method in ("fork", "spawn", "forkserver", "fork"):
                loader = torch.utils.data.DataLoader(Attacked(range(5)), num_workers=1, multiprocessing_context=method)
                for batch in loader:
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
    """
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": "100", "OTEL_TRAIN_STALL_TIMEOUT": "5m", **receiver.variables}
    assert run_script(script, **variables).stderr.count("otel-train: ") == 1
    seen = receiver.telemetry
    # By their time, since the SDK lets a flush overtake a periodic export.
    steps = [point.value for point in sorted(seen.all_points, key=attrgetter("time")) if point.name == "training.steps"]
    assert (len({point.attributes["training.run.id"] for point in seen.all_points}), seen.scalars) == (1, {})
    assert (steps, steps[-1]) == (sorted(steps), 20)


def test_ranks_keep_one_id_after_a_slow_start_in_which_one_held_the_store(run_script, receiver):
    """As NCCL's ranks do in their first collective, while they wait for rank 0."""
    script = """
import time
distributed.init_process_group("gloo")
model, store = nn.Linear(2, 1), distributed.distributed_c10d._get_default_store()
optimizer = torch.optim.SGD(model.parameters())
if distributed.get_rank() == 0:
    while len(glob.glob(".otel-train/*/*.starting.jsonl")) < 2:
        time.sleep(0.1)
    time.sleep(1)
    store.set("ready", "")
store.get("ready")
model(torch.ones(2)).sum().backward()
optimizer.step()
distributed.destroy_process_group()
"""
    run_script("import glob" + DDP + script, launcher=TORCHRUN, **LOOPBACK, **receiver.variables)
    assert [column(spans, "rank") for spans in launches(receiver.telemetry)] == [[0, 1]]
    assert len({point.attributes["training.run.id"] for point in receiver.telemetry.all_points}) == 1
