import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support.fake_record import FakeRank, command, report_of
from support.launchers import LOOPBACK, TORCHRUN
from support.monitoring import eventually, free_ports

from otel_train._internal.drill import devices, launch, ranks
from otel_train._internal.drill.scenes import HANG_SECONDS, Referee
from otel_train._internal.records.lines import RecordError

DRILL = """
    import sys, tempfile, torch
    from otel_train._internal.cli.main import main
    tempfile.tempdir = "."
    sys.exit(main(["drill", *sys.argv[1:]]))
"""


def status(rank, exit_code=None, staged=False, record=None, training=True, error=""):
    files = {f"a/{record.path.name}": record.path.read_bytes()} if record else {}
    return ranks.Status(rank, exit_code, training, staged, error, files)


@pytest.mark.long
def test_under_torchrun_each_fault_is_named_and_the_users_own_runs_and_alerts_are_left_alone(
    run_script, receiver, tmp_path
):
    (scratch := tmp_path / "scratch").mkdir()
    users_own = {"OTEL_TRAIN_STALL_TIMEOUT": "1h", "OTEL_TRAIN_ON_NONFINITE": "raise", **receiver.variables}
    line = Path("otel_train"), "drill", "--json", "--keep=kept", "--backend=gloo"
    found = json.loads(run_script(*line, launcher=[*TORCHRUN, "-m"], TMPDIR=str(scratch), **users_own).stdout)
    assert (found["result"], found["setup"]["ranks"], found["setup"]["backend"]) == ("right", 2, "gloo")
    verdicts = [report_of(tmp_path / each["records"])["verdict"] for each in found["scenes"]]
    right = [("stalled", [1]), ("straggler", [0]), ("diverged", [1]), ("killed", [1])]
    assert [(each["kind"], each["ranks"]) for each in verdicts] == right
    assert [(each["reported"]["kind"], each["reported"]["ranks"]) for each in found["scenes"]] == right
    assert (receiver.telemetry.all_points, list(scratch.glob("otel-train*"))) == ([], [])
    assert not (tmp_path / ".otel-train").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a rank outlives a killed drill by some minutes")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_rank_outlives_a_drill_that_is_stopped(start_script, tmp_path, number, code):
    drill = start_script(DRILL, "--device=cpu", instrumented=False)

    def running_ranks():
        return [
            each for each in psutil.Process(drill.pid).children() if "".join(each.cmdline()[1:2]).endswith("train.py")
        ]

    eventually(lambda: len(running_ranks()) == 2)
    children = running_ranks()
    drill.send_signal(number)
    said = drill.outcome(code).stdout
    eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in children), 2)
    if number != signal.SIGKILL:
        assert said.count(f"can't tell  rank 0 was stopped by {number.name}") == 4
        assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize(("rank", "missing"), [(0, "ranks 1-2"), (2, "rank 0")])
def test_a_missing_rank_is_named_and_nothing_is_called_right(run_script, rank, missing):
    (port,) = free_ports(1)
    place = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    outcome = run_script(DRILL, "--timeout=0.5", "--device=cpu", instrumented=False, code=3, **place)
    assert f"{missing} did not answer" in (outcome.stderr if rank else outcome.stdout)
    assert not re.search(r"^\w+ +right", outcome.stdout, re.MULTILINE)


def test_the_job_holds_what_it_reduces_until_its_group_is_destroyed(run_script):
    """Or it could deadlock on PyTorch 2.4, in a race that only a busy machine loses."""
    script = """
        import json, os, time, weakref
        from torch import distributed
        from otel_train._internal.drill import train
        store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), RANK="0", WORLD_SIZE="1")
        reduced, all_reduce, destroy = [], distributed.all_reduce, distributed.destroy_process_group
        distributed.all_reduce = lambda tensor, op: reduced.append(weakref.ref(tensor)) or all_reduce(tensor, op)

        def look_and_destroy():
            time.sleep(0.2)  # for gloo's thread to let go of its own reference
            print(json.dumps([each() is not None for each in reduced]))
            destroy()

        distributed.destroy_process_group, train.WORK_SECONDS = look_and_destroy, 0
        train.main()
    """
    options = "--backend=gloo", "--device=cpu", "--prefix=job", "--seconds=0"
    assert run_script(script, *options, instrumented=False, **LOOPBACK).said == [True]


def test_a_report_that_misses_the_fault_is_wrong(tmp_path):
    healthy = [FakeRank(tmp_path, rank=rank, ranks=2).train(50).end() for rank in range(2)]
    for scene, exit_code in {"slow": 0, "nan": 0, "kill": -9, "hang": None}.items():
        referee = Referee(scene, 2, 0, 120, tmp_path)
        statuses = [status(rank, exit_code, True, record) for rank, record in enumerate(healthy)]
        assert [referee.is_over(statuses, seconds) for seconds in (1, 2 + HANG_SECONDS)] == [scene != "hang", True]
        outcome = referee.outcome(statuses)
        assert (outcome.result, outcome.reported.kind) == ("wrong", "healthy")


@pytest.mark.parametrize(("at_fault", "result"), [(1, "right"), (0, "wrong")])
def test_the_right_kind_is_not_enough_without_the_right_rank(tmp_path, at_fault, result):
    records = [FakeRank(tmp_path, rank=rank, ranks=2).train(14) for rank in range(2)]
    for rank, record in enumerate(records):
        record.train(1, loss=float("nan") if rank == at_fault else 1.0).train(5, loss=float("nan")).end()
    referee, statuses = Referee("nan", 2, 0, 120, tmp_path), [status(n, 0, n == 1, records[n]) for n in range(2)]
    assert referee.is_over(statuses, 1)
    assert (referee.outcome(statuses).result, referee.outcome(statuses).reported.kind) == (result, "diverged")


@pytest.mark.parametrize(
    ("scene", "statuses", "seconds", "reason"),
    [
        ("kill", [status(0), status(1, -9)], 1, "rank 1 was ended by signal 9"),  # by the kernel, and not by the script
        ("hang", [status(0, 1, error="OSError: full"), status(1, staged=True)], 1, "code 1: OSError: full"),
        ("nan", [status(0), status(1, training=False)], 121, "rank 1 did not get going"),
        ("nan", [status(0, 0), status(1, 0)], 1, "rank 1 did not get going"),
    ],
)
def test_a_scene_that_was_not_staged_proves_nothing(tmp_path, scene, statuses, seconds, reason):
    referee = Referee(scene, 2, 0, 120, tmp_path)
    assert referee.is_over(statuses, seconds)
    assert (referee.outcome(statuses).result, reason in referee.outcome(statuses).reason) == ("unknown", True)


def test_the_ranks_meet_where_their_launcher_says():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
    step["SLURM_STEP_NODELIST"] = "rack[2-3]-gpu[07-09,12],login"
    first, last = (launch.from_environment(step | {"SLURM_PROCID": n, "SLURM_LOCALID": "7"}) for n in ("7", "15"))
    assert (last.member, last.local_rank, last.address, last.port) == (15, 7, "rack2-gpu07", first.port)
    assert launch.from_environment(step | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "1"}).port != first.port
    mpi = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
    assert launch.from_environment(mpi).address == "127.0.0.1"
    with pytest.raises(RecordError, match="set MASTER_ADDR"):
        launch.from_environment(mpi | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"})
    assert launch.from_environment({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}).members == 1  # a batch script's shell


def test_ranks_that_share_a_gpu_pass_for_machines_of_their_own():
    def host_ids(*uuids):
        setup = devices.setup([devices.Seat(n, n, "m", "cuda:0", "H100", uuid) for n, uuid in enumerate(uuids)], None)
        return {ranks.environment({}, setup, rank, "", False).get("NCCL_HOSTID") for rank in range(len(uuids))}

    assert (len(host_ids("a", "b", "a") - {None}), host_ids("a", "b")) == (3, {None})


def test_only_export_lets_the_job_reach_the_endpoint_and_it_keeps_the_default_limits():
    setup = devices.setup([devices.Seat(0, 0, "m", "cpu", "cpu")], None)
    users = {"OTEL_EXPORTER_OTLP_ENDPOINT": "e", "OTEL_TRAIN_TEAM": "t", "OTEL_TRAIN_PROMETHEUS_PORT": "9400"}
    never = {"OTEL_TRAIN_END_HUNG_AFTER": "1s", "OTEL_TRAIN_WEBHOOK_URL": "w", "OTEL_TRAIN_JOB_ID": "j"}
    quiet, loud = (ranks.environment(users | never, setup, 0, "", exports).keys() for exports in (False, True))
    assert (quiet & {*users, *never}, loud & {*users, *never}) == (set(), set(users))


def test_options_that_make_no_sense_are_refused():
    assert "any of hang, slow, nan, kill" in command("drill", "--scene=hang,fire", code=2)[1]
    assert "from 2 to 64" in command("drill", "--ranks=1", code=2)[1]
