"""The shipped recipe under a real Slurm: how each job ends there, in the report and in the alerts."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from stack import DEPLOY
from support.fake_record import command, report_of
from support.launchers import LOOPBACK
from support.monitoring import eventually
from support.rules import SHOWN, pages_for, scraped
from support.slurm import Slurm

pytestmark = pytest.mark.any_release

TRAINING = Path(__file__).with_name("slurm_training.py")
THREE_STEPS = """import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
for _ in range(3): model(torch.ones(1)).backward(), optimizer.step()"""
ENDS = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"
PAGES = 'ALERTS{alertstate="firing", alertname=~"Training(Failed|Lost|Stalled|Desynchronized|TimedOut|CrashLoop)"}'


@contextlib.contextmanager
def running_slurm(program, *settings, **variables):
    if os.geteuid():
        pytest.skip("slurmd needs root")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "OTEL_TRAIN_EXIT_TIMEOUT": "15",
        **LOOPBACK,
        **variables,
    }
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, Slurm(Path(folder), program, variables, *settings) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def slurm(program, receiver, replay):
    with running_slurm(program, **receiver.variables) as cluster:
        yield cluster


def test_the_prolog_switches_it_on_for_a_plain_launch_line_unless_the_user_opts_out(program, receiver, tmp_path):
    endpoint, shipped = receiver.variables["OTEL_EXPORTER_OTLP_ENDPOINT"], DEPLOY / "slurm" / "task_prolog.sh"
    (prolog := Path(shutil.copy(shipped, tmp_path))).write_text(
        shipped.read_text().replace("http://monitor:4317", endpoint)
    )
    with running_slurm(program, f"TaskProlog={prolog}") as slurm:
        slurm.run("srun", "--job-name=plain", "python", "-c", THREE_STEPS)
        assert receiver.telemetry.where("training.run.name", "plain").value("training.steps") == 3
        assert report_of("plain", "--dir", slurm.folder)["verdict"]["kind"] == "healthy"
        names = "OTEL_TRAIN_AUTOSTART", "OTEL_METRIC_EXPORT_INTERVAL", "OTEL_EXPORTER_OTLP_ENDPOINT"
        assert slurm.run("srun", "printenv", *names, OTEL_TRAIN_AUTOSTART="off").split() == ["off", "15000", endpoint]


def test_jobs_end_as_users_expect_and_the_report_and_the_alerts_agree(slurm, receiver, replay):
    def submit(name, *options, **variables):
        shape = f"--job-name={name}", "--nodes=2", "--ntasks-per-node=1", "--account=lab", "--parsable"
        return slurm.run("sbatch", *shape, *options, DEPLOY / "slurm" / "train.sbatch", TRAINING, name, **variables)

    def training(job):
        eventually((slurm.folder / f"training-{slurm.job(job)['JobId']}").exists, 240)

    training(limited := submit("limit", "--time=1"))
    hung, array = submit("hang", OTEL_TRAIN_END_HUNG_AFTER="25s"), submit("array", "--array=0-1")
    training(requeued := f"{array}_1")
    slurm.run("scontrol", "requeue", requeued)
    killed, cancelled = submit("kill"), submit("cancel")
    training(cancelled)
    slurm.run("scancel", cancelled)

    jobs = {
        "limit": limited,
        "hang": hung,
        "failed": f"{array}_0",
        "requeued": requeued,
        "kill": killed,
        "cancel": cancelled,
    }
    eventually(lambda: all(slurm.job(job)["JobState"] in ENDS for job in jobs.values()), 300)
    ends = {name: (slurm.job(job)["JobState"], int(slurm.job(job)["Restarts"])) for name, job in jobs.items()}
    assert ends == {
        "limit": ("TIMEOUT", 0),
        "hang": ("COMPLETED", 1),
        "failed": ("FAILED", 0),
        "requeued": ("COMPLETED", 1),
        "kill": ("FAILED", 0),
        "cancel": ("CANCELLED", 0),
    }, [path.read_text() for path in slurm.folder.glob("slurm-*.out")]

    infos = {
        p.attributes["training.run.id"]: p.attributes
        for p in receiver.telemetry.all_points
        if p.name == "training.run.info"
    }
    records, names = slurm.folder / ".otel-train", {slurm.job(job)["JobId"]: name for name, job in jobs.items()}
    reports = {}
    for run in json.loads(command("list", "--dir", records, "--attempt", "all", "--json")[0]):
        info = infos[run["id"]]
        assert [info[f"training.job.{key}"] for key in ("user", "partition")] == ["root", "main"]
        reports[names[info["training.job.id"]], info["training.job.attempt"]] = report_of(records / run["id"])
    found = {
        name: (each["verdict"]["kind"], each["verdict"]["ranks"])
        for (name, at), each in reports.items()
        if at == "first"
    }
    assert found == {
        "limit": ("timed_out", []),
        "hang": ("stalled", [1]),
        "failed": ("failed", [1]),
        "requeued": ("preempted", []),
        "kill": ("killed", [1]),
        "cancel": ("preempted", []),
    }
    assert {name for name, attempt in reports if attempt == "later"} == {"hang", "requeued"}
    limits = [point.value for point in receiver.telemetry.all_points if point.name == "training.run.time_to_limit"]
    assert 0 < max(limits) < 60

    def pages(*names):
        return [page for name in names for page in pages_for(reports[name, "first"])]

    ever, now = f"group by ({SHOWN}) (count_over_time({PAGES}[1h]))", f"group by ({SHOWN}) ({PAGES})"
    series = scraped(receiver.telemetry.all_points)
    replay(
        series, (ever, "10m", pages("limit", "hang", "failed", "kill")), (now, "10m", pages("limit", "failed", "kill"))
    )
