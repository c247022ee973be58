"""The two settings that act with no stack: the webhook, and ending a job that hangs."""

import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.fake_record import command, report_of
from support.launchers import LOOPBACK, NO_EXPORT
from support.monitoring import eventually, free_ports

import otel_train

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
    import os, signal, sys, time, torch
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
        time.sleep(2 * (step == 1))  # other threads begin the record and the supervisor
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
        assert run_script(STEPS, "well", OTEL_TRAIN_WEBHOOK_URL=url, **NO_EXPORT).stdout == ""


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
