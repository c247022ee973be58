"""One real process in trouble, and one that is not though it may look so."""

import os
import signal

import pytest
from support.fake_record import command, report_of
from support.launchers import NO_EXPORT
from support.monitoring import eventually

START = """
import gc, os, psutil, shutil, subprocess, sys, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step(extra=0.0):
    optimizer.zero_grad()
    (model(torch.ones(2, 4)).square().mean() + extra).backward()
    optimizer.step()
"""
SCRIPTS = {
    "skipped updates": """
scaler = torch.amp.GradScaler("cpu")
for number in range(60):
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(2, 4)).sum()).backward()
    if number % 4:
        model.weight.grad.fill_(float("inf"))
    scaler.step(optimizer), scaler.update()""",
    "a rate of 0": """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda number: float(number < 15))
for _ in range(60):
    step(), schedule.step()""",
    "no gradients": """
for _ in range(60):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.zero_grad()
    optimizer.step()""",
    "one idle optimizer of two": """
idle = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.0)
for _ in range(60):
    step(), idle.step()""",
    "collections": """
began = time.time()
for number in range(10**6):
    step(), gc.collect()
    if number > 12 and time.time() > began + 3:
        break""",
    "a shared core": """
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
busy = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
for _ in range(2):
    subprocess.Popen([sys.executable, "-I", "-c", busy], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
step()
began = time.time()
while time.time() < began + 8:
    step()""",
    "an exit in the loop": """
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=50)
for number in range(1, 51):
    step(), schedule.step()
    if number == 12:
        sys.exit(0)""",
    "an exit after a shorter loop": """
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
def main():
    for _ in range(12):
        step(), schedule.step()
sys.exit(main())""",
}


@pytest.fixture(autouse=True)
def in_the_scripts_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("skipped updates", "not_learning", "skipped the update in 45 of 60 steps"),
        ("a rate of 0", "not_learning", "was 0 in 45 of 60 steps"),
        ("no gradients", "not_learning", "had a gradient in 60 of 60 steps"),
        ("one idle optimizer of two", "healthy", "Healthy"),
        ("collections", "gc_bound", "garbage collector"),
        ("a shared core", "cpu_starved", "had no CPU"),
        ("an exit in the loop", "stopped_early", "after step 12 of 50"),
        ("an exit after a shorter loop", "healthy", "Healthy"),
    ],
)
def test_the_verdict(run_script, name, kind, words):
    run_script(START + SCRIPTS[name], **NO_EXPORT)
    assert report_of()["verdict"]["kind"] == kind
    assert words in command("report")[0]


SAVES = """
def train(save, last=14, bad_loss=0, bad_gradient=0):
    for number in range(1, last + 1):
        step(float("nan") if number == bad_loss else (model.weight * 0).sum().sqrt() if number == bad_gradient else 0.0)
        if number % 5 == 0:
            save(number)
def plain(number):
    torch.save(model.state_dict(), f"step-{number}.pt")
def renamed(number):
    with open("saving.tmp", "wb") as file:
        torch.save(model.state_dict(), file)
    os.replace("saving.tmp", f"step-{number}.pt")
def rotated(number):
    if number > 5:
        os.replace("last.pt", "before.pt")
    torch.save(model.state_dict(), "last.pt")
def replaced(number):
    torch.save(model.state_dict(), "saving.tmp")
    os.replace("saving.tmp", "last.pt")
def only_newest(number):
    if number > 5:
        os.remove(f"step-{number - 5}.pt")
    plain(number)
def in_a_folder(number):
    os.mkdir("draft")
    torch.save(model.state_dict(), "draft/model.pt")
    os.rename("draft", f"step-{number}")
"""


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("plain, bad_gradient=10", "step-5.pt"),
        ("plain, bad_loss=11", "step-10.pt"),
        ("plain, last=10, bad_gradient=10", "step-5.pt"),
        ("renamed, last=20, bad_loss=13", "step-10.pt"),
        ("rotated, bad_loss=8", "before.pt"),
        ("in_a_folder, bad_loss=8", "step-5/model.pt"),
        ("replaced, bad_loss=8", None),
        ("only_newest, last=20, bad_loss=8", None),
    ],
)
def test_the_recommended_checkpoint_is_there_and_good(run_script, tmp_path, call, expected):
    said = run_script(f"{START}{SAVES}train({call})", **NO_EXPORT).stderr
    verdict = report_of()["verdict"]
    assert (verdict["kind"], verdict["checkpoint"]) == ("diverged", expected and str(tmp_path / expected))
    if expected is None:
        assert "No good checkpoint is left" in verdict["evidence"][-1]
        assert "last good checkpoint /" not in said
    elif "last=10" not in call:
        assert f"last good checkpoint {tmp_path / expected}" in said


def test_a_failure_before_the_first_step_is_the_latest_run(run_script, receiver):
    run_script(START + "step()", **NO_EXPORT)
    run_script(START + "model.load_state_dict({})", code=1, **receiver.variables)
    found = report_of()
    assert (found["name"], found["verdict"]["kind"], found["verdict"]["phase"]) == ("train", "failed", "startup")
    assert found["verdict"]["location"].endswith("train.py:9, in <module>")
    assert (receiver.telemetry.state, list(found["phase_seconds"])) == ("failed", ["startup"])


def test_a_hang_before_the_first_step_is_reported_while_it_lasts(start_script, receiver):
    running = start_script(START + "input()", OTEL_TRAIN_FIRST_STEP_TIMEOUT="2s", **receiver.variables)
    assert receiver.wait_for(lambda seen: seen.named("stall"))[0]["training.phase.name"] == "startup"
    receiver.wait_for(lambda seen: seen.all_points and seen.state == "running")
    eventually(lambda: report_of()["verdict"]["kind"] == "stalled")
    running.send_signal(signal.SIGTERM)
    assert running.wait(60) == -signal.SIGTERM
    assert [report_of()["verdict"][key] for key in ("kind", "phase")] == ["stalled", "startup"]


@pytest.mark.parametrize("then", ["", "import otel_train; otel_train.init(run_name='named'); step()"])
def test_the_record_of_a_slow_start_is_withdrawn(start_script, receiver, tmp_path, then):
    running = start_script(f"{START}input()\n{then}", **receiver.variables)
    eventually(lambda: list(tmp_path.glob(".otel-train/*/*.starting.jsonl")))
    assert report_of()["verdict"]["kind"] == "unknown"
    running.say()
    assert running.outcome().stderr.count("otel-train: ") == bool(then)
    assert [path.name for path in tmp_path.glob(".otel-train/*/rank-*")] == ["rank-0.jsonl"] * bool(then)
    assert [span["training.run.name"] for span in receiver.telemetry.spans("training.run")] == ["named"] * bool(then)
    assert receiver.telemetry.where("training.run.name", "train").state == "completed"


def test_a_load_during_a_slow_start_belongs_to_the_run(start_script, receiver, tmp_path):
    load = "import otel_train\nwith otel_train.checkpoint('old', operation='load'): pass\n"
    running = start_script(f"{START}{load}input()\nstep()", **receiver.variables)
    eventually(lambda: list(tmp_path.glob(".otel-train/*/*.starting.jsonl")))
    running.say()
    running.outcome()
    assert len(receiver.telemetry.spans("training.checkpoint")) == 1


def test_an_idle_server_with_a_process_group_is_no_training(start_script, receiver, tmp_path):
    script = """
        import sys, time, torch
        rank = int(sys.argv[1])
        torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
        with torch.no_grad():
            torch.nn.Linear(2, 2)(torch.ones(2))
        time.sleep(5 * (rank == 0))
        request = torch.ones(1)
        torch.distributed.broadcast(request, 0)
        torch.distributed.destroy_process_group()
    """
    variables = {"OTEL_TRAIN_FIRST_STEP_TIMEOUT": "1s", "GLOO_SOCKET_IFNAME": "lo", **receiver.variables}
    ranks = [start_script(script, str(rank), tmp_path / "store", **variables) for rank in range(2)]
    assert not any("stalled" in running.outcome().stderr for running in ranks)
    assert (list(tmp_path.glob(".otel-train/*/rank-*")), receiver.telemetry.spans("training.run")) == ([], [])


def test_a_crash_leaves_its_stack_and_the_script_still_owns_faulthandler(run_script):
    script = START + "import faulthandler\nstep()\nassert not faulthandler.is_enabled()\n"
    script += "while '.crash' not in str(psutil.Process().open_files()): time.sleep(0.05)\n"
    crash = "os.kill(os.getpid(), 11)"
    assert run_script(script + crash, code=-signal.SIGSEGV, **NO_EXPORT).stderr == ""
    assert report_of()["verdict"]["location"].endswith("train.py:13, in <module>")
    said = run_script(f"{script}faulthandler.enable()\n{crash}", code=-signal.SIGSEGV, **NO_EXPORT).stderr
    assert "Fatal Python error: Segmentation fault" in said


def test_loader_workers_memory_is_exported(start_script, receiver):
    script = """
class Hoarding(list):
    def __getitem__(self, index):
        self.append(bytes(range(256)) * 2**18 if index < 2 else b"")
        return 0
for _ in torch.utils.data.DataLoader(Hoarding(range(10**5)), num_workers=2):
    step(), time.sleep(0.05)
"""
    running = start_script(START + script, OTEL_METRIC_EXPORT_INTERVAL="200", **receiver.variables)
    receiver.wait_for(lambda seen: (seen.value("training.loader.memory.usage") or 0) > 2 * 2**26)
    # Each worker's resident size holds nearly all of its parent's too.
    seen = receiver.telemetry
    assert seen.value("training.loader.memory.usage") < 2 * 2**26 + seen.value("training.process.memory.usage")
    os.killpg(running.pid, signal.SIGKILL)
