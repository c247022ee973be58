"""Real processes, and what they leave on the disk."""

import json
import math
import os
import signal
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_record import ON_REQUEST, command, report_of, step_shown
from support.long_run import write_long_run
from support.monitoring import eventually

from otel_train._internal.sinks.durations import StepTimes

STEPS = "import otel_train\nfor _ in otel_train.step_iterator(range(7), samples=2): otel_train.log(loss=0.5)\n"


def test_a_run_with_no_sdk_leaves_a_record_that_git_ignores(run_script, program, tmp_path):
    subprocess.run([program("git"), "init", "-q"], check=True)
    said = run_script("import os; os.mkdir('away'); import otel_train; os.chdir('away')\n" + STEPS, instrumented=False)
    found = report_of(said.stderr.split("otel-train report ")[1].strip())
    assert [found[key] for key in ("name", "state", "step", "samples", "loss")] == ["train", "completed", 7, 14, 0.5]
    assert subprocess.check_output(["git", "status", "--porcelain"], text=True) == "?? train.py\n"


def test_the_users_own_folder_is_not_hidden_from_git_and_none_means_nowhere(run_script, tmp_path):
    run_script(STEPS, instrumented=False, OTEL_TRAIN_DIR=" None ")
    assert os.listdir() == ["train.py"]
    run_script(STEPS, instrumented=False, OTEL_TRAIN_DIR=".")
    assert report_of("--dir", ".")["step"] == 7
    assert not (tmp_path / ".gitignore").exists()


@pytest.mark.fresh
def test_a_training_imports_neither_the_commands_libraries_nor_the_profiling(run_script):
    script = STEPS + "otel_train.finish(); import sys, json; print(json.dumps(list(sys.modules)))"
    assert not {"rich", "plotly", "jinja2", "numpy", "otel_train._internal.profiling"} & set(
        run_script(script, instrumented=False).said
    )


def test_a_live_run_is_running_and_after_sigkill_it_is_killed_with_its_steps(start_script):
    running = start_script(ON_REQUEST, instrumented=False)
    running.say(25), running.read_line()
    eventually(lambda: step_shown() == 25)
    assert report_of()["state"] == "running"
    running.kill(), running.wait()
    found = report_of()
    assert (found["state"], found["verdict"]["kind"], found["step"]) == ("killed", "killed", 25)


def test_no_five_seconds_of_a_long_run_go_unwritten(rank):
    fake = rank().train(1, seconds=86_400)
    for _ in range(100):
        fake.train(1, seconds=0.5)
    times = [line[0] for line in map(json.loads, fake.path.read_text().splitlines()) if isinstance(line, list)][1:]
    assert max(later - earlier for earlier, later in zip(times, [*times[1:], 86_450], strict=True)) == 4


@pytest.mark.long
def test_a_week_of_the_wordiest_run_fits_in_50_megabytes(records):
    sizes = write_long_run(records, days=1.5)
    assert sizes[-1] + (sizes[-1] - sizes[-2]) * 11 < 50e6  # the benchmark writes the whole week


def test_every_anomaly_is_kept_however_thick_they_come(rank):
    fake = rank()
    for _ in range(3000):
        fake.step(0.001), fake.step(0.001, loss=math.nan)
    fake.end()
    lines = [line for line in map(json.loads, fake.path.read_text().splitlines()) if isinstance(line, dict)]
    in_full = [line["step"] for line in lines if line.get("type") == "event"]
    brief = [step for line in lines if line.get("type") == "repeats" for step in line["steps"]]
    assert brief
    assert in_full + brief == list(range(2, 6001, 2))
    assert report_of()["anomaly_counts"] == {"training.nonfinite": 3000}


@pytest.mark.parametrize("folder", ["train.py/records", "/proc/records"])
def test_a_folder_that_cannot_be_written_is_one_warning(run_script, folder):
    outcome = run_script(STEPS + "otel_train.finish()\n" + STEPS, instrumented=False, OTEL_TRAIN_DIR=folder)
    assert outcome.stderr.count("record can't be written") == 1
    assert outcome.stderr.count(": 7 steps") == 2
    assert "otel-train report" not in outcome.stderr


def test_a_disk_that_fills_is_one_warning_and_nothing_is_lost_once_it_has_room(start_script):
    script = """
        import resource, sys, otel_train
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
        for _ in otel_train.step_iterator(range(50)): pass
        sys.stdin.readline()
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    """
    running = start_script(script, instrumented=False, PYTHONDONTWRITEBYTECODE="1")
    assert "record can't be written" in running.stderr.readline()
    running.say()
    assert "record" not in running.outcome().stderr
    assert [report_of()[key] for key in ("state", "step", "missing")] == ["completed", 50, []]


def test_a_disk_that_hangs_holds_up_neither_the_steps_nor_the_exit(run_script):
    hang = "import pathlib, threading; pathlib.Path.mkdir = lambda *_, **__: threading.Event().wait()\n"
    script = hang + STEPS.replace("7", "50_000")
    assert "50,000 steps" in run_script(script, instrumented=False, OTEL_TRAIN_EXIT_TIMEOUT="0.2").stderr


def test_a_script_that_closes_our_file_never_gets_our_lines_in_its_own(start_script, tmp_path):
    script = """
        import os, sys, otel_train, psutil
        otel_train.traced_step(int)()
        sys.stdin.readline()
        (ours,) = [each.fd for each in psutil.Process().open_files() if each.path.endswith(".jsonl")]
        os.dup2(os.open("mine", os.O_WRONLY | os.O_CREAT), ours)
        otel_train.traced_step(int)()
    """
    running = start_script(script, instrumented=False)
    eventually(lambda: step_shown() == 1)
    running.say(), running.outcome()
    assert ((tmp_path / "mine").read_text(), report_of()["step"]) == ("", 2)


def test_ranks_and_runs_share_a_folder_and_an_id_never_steers_the_path(start_script, tmp_path):
    ids = ["../../out", "..\\..\\out", "/"]
    started = [
        start_script(STEPS, instrumented=False, OTEL_TRAIN_RUN_ID=id, RANK=str(rank), WORLD_SIZE="2")
        for id in ids
        for rank in range(2)
    ]
    for each in started:
        each.outcome()
    assert sorted(os.listdir()) == [".otel-train", "train.py"]
    assert len(list(tmp_path.glob(".otel-train/*/rank-?.jsonl"))) == 6
    assert [(found["id"], found["samples"]) for found in map(report_of, ids)] == [(id, 28) for id in ids]


def test_an_id_that_is_used_again_overwrites_nothing(run_script):
    for steps in "7", "3":
        run_script(STEPS.replace("7", steps), instrumented=False, OTEL_TRAIN_RUN_ID="fixed")
    assert [run["step"] for run in json.loads(command("list", "--json")[0])] == [7, 3]
    assert report_of("fixed")["step"] == 3


def test_the_environment_and_the_command_line_stay_out_of_the_record(run_script, records):
    script = "import otel_train; otel_train.init(hyperparameters={'api_key': 'hush', 'lr': 0.1})\n" + STEPS
    run_script(script, "--token=hush", instrumented=False, PASSWORD="hush", OTEL_EXPORTER_OTLP_HEADERS="a=hush")
    assert "hush" not in next(records.glob("*/*.jsonl")).read_text()
    assert report_of()["hyperparameters"] == {"api_key": "[withheld]", "lr": 0.1}


def test_watch_follows_a_run_in_a_terminal_until_it_ends(start_script):
    running = start_script(ON_REQUEST, instrumented=False, OTEL_TRAIN_TOTAL_STEPS="100")
    running.say(25), running.read_line()
    eventually(step_shown)
    ours, theirs = os.openpty()
    arguments = [sys.executable, "-m", "otel_train", "report", "--watch"]
    watching = subprocess.Popen(arguments, stdout=theirs, env={"TERM": "xterm", "PYTHONUTF8": "1"})
    os.close(theirs)

    def wait_for(text):
        shown, deadline = b"", time.monotonic() + 60
        while text.encode() not in shown:
            assert time.monotonic() < deadline
            shown += os.read(ours, 65536)
        return shown.decode(errors="ignore")

    assert "━" in wait_for("25 of 100")
    running.say(35)
    wait_for("60 of 100")
    running.send_signal(signal.SIGTERM)
    wait_for("Preempted after step 60")
    with pytest.raises(OSError, match="Input/output"):
        wait_for("the end of its output")
    assert watching.wait(60) == 0


@given(st.lists(st.lists(st.floats(1e-6, 1e4), max_size=40), max_size=8))
def test_percentiles_are_within_half_a_percent_and_leave_out_the_warm_up(batches):
    times, every = StepTimes(), [seconds for batch in batches for seconds in batch]
    for batch in batches:
        times.add(batch)
    warm = sorted(every[min(5, len(every) // 2) :])
    expected = [warm[-(-len(warm) * percent // 100) - 1] for percent in (50, 90, 99, 100)] if every[1:] else []
    assert (times.percentiles(0.5, 0.9, 0.99, 1) or []) == pytest.approx(expected, rel=0.0051)
