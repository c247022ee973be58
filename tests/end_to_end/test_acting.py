"""The two settings that act with no stack: the webhook, and ending a job that hangs."""

import json
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.fake_record import command, report_of
from support.launchers import LOOPBACK, NO_EXPORT
from support.monitoring import eventually, free_ports

import otel_train
from otel_train._internal.supervisor import hung_jobs

pytestmark = pytest.mark.any_release

STEPS = """
    import os, signal, sys, time, otel_train
    for number in otel_train.step_iterator(range(1, 21)):
        time.sleep(0.01)
        otel_train.log(loss=float("nan") if sys.argv[1] == "nan" and number > 10 else 1.0)
        if number == 15 and sys.argv[1] != "well":
            input()
            os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "kill" else 1 / 0
"""
RANK = """
    import glob, os, psutil, signal, sys, time, torch
    def is_supervised():
        found = psutil.process_iter(["cwd", "cmdline"])
        return any(os.getcwd() in str(each.info) and "supervisor.process" in str(each.info) for each in found)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    class Slow:
        def __reduce__(self):
            return time.sleep(20) or (int, ())
    for step in range(1, 21):
        if step == 10 and os.environ["RANK"] == "1":
            if sys.argv[1] == "save":
                torch.save(Slow(), "slow.pt")
            else:
                os.kill(os.getpid(), signal.SIGSTOP) if sys.argv[1] == "freeze" else time.sleep(3600)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        while step == 1 and not (len(glob.glob(".otel-train/*/rank-?.jsonl")) == 2 and is_supervised()):
            time.sleep(0.05)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.headers = self.headers
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.messages, server.statuses = [], []
    url = f"http://127.0.0.1:{server.server_port}/services/hush"
    server.variables = {"OTEL_TRAIN_WEBHOOK_URL": url, "OTEL_TRAIN_EXIT_TIMEOUT": "60", **NO_EXPORT}
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()


def told(hook):
    details = [message["otel_train"] for message in hook.messages]
    return [(each["event"], each["state"], each["findings"][0]["kind"]) for each in details]


def test_a_finding_is_posted_while_the_run_goes_on_and_the_end_before_it_exits(start_script, hook, tmp_path):
    running = start_script(
        STEPS, "nan", OTEL_TRAIN_RUN_NAME="<!here> @everyone ```", OTEL_TRAIN_TEAM="vision", **hook.variables
    )
    eventually(lambda: hook.messages)
    running.say()
    said = running.outcome(1).stderr
    assert told(hook) == [("finding", "running", "diverged"), ("end", "failed", "diverged")]
    last = hook.messages[-1]
    assert ("Diverged at step 11" in last["content"], "of vision) failed after" in last["text"]) == (True, True)
    assert ("<" in last["text"], last["content"].count("```"), last["allowed_mentions"]) == (False, 2, {"parse": []})
    assert (hook.headers["Content-Type"], hook.headers["User-Agent"][:10]) == ("application/json", "otel-train")
    kept = [path.read_text() for path in tmp_path.glob(".otel-train/*/*")]
    assert "hush" not in "".join([said, *kept, json.dumps(hook.messages)])


def test_the_end_of_a_killed_process_is_posted(start_script, hook, tmp_path):
    running = start_script(STEPS, "kill", **hook.variables)
    eventually(lambda: [path for path in tmp_path.glob(".otel-train/*/rank-0.jsonl") if '"step"' in path.read_text()])
    running.say(), running.outcome(-signal.SIGKILL)
    assert eventually(lambda: told(hook)) == [("end", "killed", "killed")]


def test_a_busy_webhook_is_tried_again_and_a_refusal_is_one_warning_without_the_url(run_script, hook):
    hook.statuses = [429, 404]
    said = run_script(STEPS, "well", **hook.variables).stderr
    assert told(hook) == [("end", "completed", "healthy")] * 2
    assert (said.count("the webhook did not take a message (HTTP 404)"), "hush" in said) == (1, False)


def test_a_webhook_that_never_answers_leaves_the_exit_code_and_the_output(run_script):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/"
        script = STEPS + "    print('trained', number)\n    sys.exit(5)"
        assert run_script(script, "well", code=5, OTEL_TRAIN_WEBHOOK_URL=url, **NO_EXPORT).stdout == "trained 20\n"


def test_no_message_shows_the_url(monkeypatch, tmp_path):
    monkeypatch.setattr("otel_train._internal.schema.features.TABLE", [])
    monkeypatch.chdir(tmp_path)
    for typed in "hooks.example.org/hush", " 'https://hooks.example.org/hush' ":
        monkeypatch.setenv("OTEL_TRAIN_WEBHOOK_URL", typed)
        said = "".join(command("doctor", code=(0, 1)))
        assert ("OTEL_TRAIN_WEBHOOK_URL" in said, "hush" in said) == (True, False)
    with pytest.raises(ValueError, match=r"init\(webhook_url=\.\.\.\): expected a URL"):
        otel_train.init(webhook_url="hush")


@pytest.fixture
def two_ranks(start_script, hook):
    def start(fault):
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), **LOOPBACK}
        limits = {
            "OTEL_TRAIN_STALL_TIMEOUT": "4s",
            "OTEL_TRAIN_END_HUNG_AFTER": "10s",
            "OTEL_TRAIN_FIRST_STEP_TIMEOUT": "5m",
        }
        return [start_script(RANK, fault, RANK=rank, **meeting, **limits, **hook.variables) for rank in "01"]

    return start


@pytest.mark.parametrize(("fault", "culprits_code"), [("hang", 124), ("freeze", -signal.SIGKILL)])
def test_a_hung_job_is_ended_and_the_record_names_the_culprit(two_ranks, hook, tmp_path, fault, culprits_code):
    waiting, culprit = two_ranks(fault)
    assert "exits with 124: the job has hung for 10.0 s" in waiting.outcome(124).stderr
    culprit.outcome(culprits_code)
    verdict = report_of("--dir", tmp_path / ".otel-train")["verdict"]
    assert (verdict["kind"], verdict["ranks"]) == ("stalled", [1])
    assert eventually(lambda: told(hook)[1:]) == [("end", "failed", "stalled")]
    assert [message["otel_train"]["findings"][0]["ranks"] for message in hook.messages] == [[1], [1]]


def test_a_job_that_waits_for_a_save_is_not_ended(two_ranks, hook):
    assert [rank.outcome().code for rank in two_ranks("save")] == [0, 0]
    assert [event for event, *_ in told(hook)] == ["end"]


def test_one_process_that_hangs_is_ended_and_its_restart_with_the_same_id_is_not(start_script, run_script):
    variables = {
        "OTEL_TRAIN_STALL_TIMEOUT": "1",
        "OTEL_TRAIN_END_HUNG_AFTER": "2",
        "OTEL_TRAIN_RUN_ID": "same",
        **NO_EXPORT,
    }
    assert start_script(STEPS, "hang", **variables).wait(120) == 124
    assert "completed" in run_script(STEPS, "well", **variables).stderr


def test_a_restart_gets_a_supervisor_while_the_one_before_is_still_posting(start_script, run_script):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        same = {"OTEL_TRAIN_RUN_ID": "same", "OTEL_TRAIN_STALL_TIMEOUT": "1", **NO_EXPORT}
        run_script(STEPS, "well", OTEL_TRAIN_WEBHOOK_URL=f"http://127.0.0.1:{deaf.getsockname()[1]}/", **same)
        assert start_script(STEPS, "hang", OTEL_TRAIN_END_HUNG_AFTER="2", **same).wait(120) == 124


def test_one_process_that_holds_the_gil_is_killed(start_script, tmp_path):
    script = STEPS.replace("input()", "import ctypes; input(); ctypes.PyDLL(None).sleep(3600)")
    running = start_script(script, "hang", OTEL_TRAIN_STALL_TIMEOUT="1", OTEL_TRAIN_END_HUNG_AFTER="5", **NO_EXPORT)
    assert "stalled" in running.stderr.readline()
    eventually(lambda: report_of("--dir", tmp_path)["verdict"]["kind"] == "stalled")
    running.say()
    assert running.wait(120) == -signal.SIGKILL


# Each leaves a record that ends in a stall, while the training goes on.
SILENCES = {
    "a full disk": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))",
    "an error in the core": "from otel_train._internal.core.run import Run; Run.take = lambda *_: 1 / 0",
    "an error in the recorder": "from otel_train._internal.sinks.record.recorder import Recorder; Recorder._add = None",
    "a disk that hangs": "import otel_train._internal.sinks.record.file as f; f.os = Hung()",
}


@pytest.mark.parametrize("silence", SILENCES)
def test_a_job_whose_record_falls_silent_is_neither_ended_nor_called_killed(start_script, tmp_path, silence):
    script = f"""
        import os, time, otel_train
        step = otel_train.traced_step(lambda: time.sleep(0.01) or 1.0)
        class Hung:
            __getattr__ = lambda *_: time.sleep(3600)
        step(), step(), input()
        {SILENCES[silence]}
        while not os.path.exists("enough"):
            step()
    """
    limits = {"OTEL_TRAIN_STALL_TIMEOUT": "1", "OTEL_TRAIN_END_HUNG_AFTER": "8", "OTEL_TRAIN_STRICT": "0"}
    running = start_script(script, **limits, **NO_EXPORT)
    assert "stalled" in running.stderr.readline()
    eventually(lambda: report_of("--dir", tmp_path)["verdict"]["kind"] == "stalled")
    running.say()
    with pytest.raises(subprocess.TimeoutExpired):
        running.wait(8 + hung_jobs.KILL_SECONDS + 6)
    assert not list(tmp_path.glob(".otel-train/*/*.hung"))
    (tmp_path / "enough").touch()
    assert running.wait(60) == 0
    if silence != "a disk that hangs":  # there not even the mark can be written
        found = report_of("--dir", tmp_path)
        assert found["state"] == ("completed" if silence == "an error in the core" else "unknown")
        assert found["checks"]["killed"]["status"] == "not_checked"
        assert "could not write all its lines" in found["missing"][-1]


def test_a_rank_that_makes_progress_refuses_an_order_to_end(start_script, tmp_path):
    script = """
        import os, time, otel_train
        from otel_train._internal.runtime import runs
        while runs.refused_order is None:
            with otel_train.step():
                time.sleep(0.01)
    """
    running = start_script(script, OTEL_TRAIN_END_HUNG_AFTER="1h", **NO_EXPORT)
    (record,) = eventually(lambda: list(tmp_path.glob(".otel-train/*/rank-0.jsonl")))
    record.with_suffix(".hung").write_text('{"reason": "a supervisor on another machine errs", "exit_at": 0}')
    assert "completed" in running.outcome().stderr
