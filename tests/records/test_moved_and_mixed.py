"""Records as people copy, pack, delete and name them."""

import gzip
import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support.fake_record import ON_REQUEST, command, report_of, step_shown
from support.monitoring import eventually

pytestmark = pytest.mark.any_release


def listed(*arguments):
    return json.loads(command("list", "--json", *arguments)[0])


def test_two_jobs_that_share_an_id_at_once_are_two_runs(start_script):
    shared = {"instrumented": False, "OTEL_TRAIN_RUN_ID": "same", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    started = []
    for rank, steps in (0, 10), (1, 30), (0, 30), (1, 10):
        started.append(start_script(ON_REQUEST, RANK=str(rank), MASTER_PORT=str(29500 + steps), **shared))
        started[-1].say(steps), started[-1].read_line()
    for each in started:
        each.outcome()
    assert sorted((run["step"], run["ranks"], run["samples"]) for run in listed()) == [(10, 2, 40), (30, 2, 120)]
    assert "of another job with this id" in report_of("same")["missing"][0]


def test_ranks_that_cannot_be_told_apart_are_left_out_and_named(rank):
    for number, steps, at in (0, 100, 0), (1, 300, 0.1), (0, 300, 0.2), (1, 100, 0.3):
        rank(rank=number, ranks=2, at=at).train(steps).end()
    assert sorted((run["step"], run["ranks"], run["samples"]) for run in listed()) == [(100, 1, 400), (300, 1, 1200)]
    assert "nothing says which is whose" in " ".join(report_of()["missing"])


def test_a_folder_that_was_copied_over_anothers_gives_two_runs(rank, records):
    for id, ranks, at in ("wide", 4, 0), ("narrow", 2, 500):
        for number in range(ranks):
            rank(id=id, rank=number, ranks=ranks, at=at).train(10 * ranks).end()
    shutil.copytree(records / "narrow", records / "wide", dirs_exist_ok=True)
    shutil.rmtree(records / "narrow")
    found = report_of()
    assert (found["id"], found["ranks"], found["samples"]) == ("narrow", 2, 2 * 20 * 4)
    assert found["missing"] == ["left out rank-2.jsonl, rank-3.jsonl: of another run, wide"]
    assert [(run["id"], run["samples"]) for run in listed()] == [("wide", 2 * 40 * 4), ("narrow", 2 * 20 * 4)]


def test_a_strangers_file_in_the_middle_of_a_folder_is_left_out(rank):
    paths = [rank(rank=number, ranks=3).train(10).end().path for number in range(3)]
    shutil.move(rank(id="b", rank=1, ranks=3, at=-500).train(50).end().path, paths[1])
    found = report_of("a")
    assert (found["ranks"], found["samples"]) == (2, 2 * 40)
    assert "left out rank-1.jsonl: of another run, b" in found["missing"]


@pytest.mark.parametrize("name", ["rank-4.jsonl", "rank-1 copy.jsonl"])
def test_a_stray_copy_counts_once(rank, name):
    paths = [rank(rank=number, ranks=4).train(10).end().path for number in range(4)]
    shutil.copy(paths[1], paths[1].with_name(name))
    found = report_of()
    assert (found["ranks"], found["samples"]) == (4, 4 * 40)
    assert ["the same record as" in each for each in found["missing"]] == [True]


@pytest.mark.parametrize("finished", ["rank-0 (1).jsonl", "rank-0.jsonl"])
def test_of_two_copies_the_longer_is_read(rank, finished):
    fake = rank().train(62)
    early = fake.path.read_bytes()
    whole = fake.train(38).end().path.read_bytes()
    for name in "rank-0 (1).jsonl", "rank-0.jsonl":
        fake.path.with_name(name).write_bytes(whole if name == finished else early)
    assert [report_of()[key] for key in ("state", "step")] == ["completed", 100]


@pytest.mark.parametrize("ending", ["nan", "nan, and more saves", "SIGTERM"])
def test_a_budget_never_costs_the_latest_checkpoint(rank, ending):
    fake = rank()
    for number in range(1, 5981):
        fake.step(0.001), fake.save_file(f"checkpoints/step-{number}.pt")
        if number % 500 == 0:
            fake.tick()
    for number in range(5981, 5981 + {"nan": 1, "SIGTERM": 0}.get(ending, 100)):
        fake.train(1, seconds=0.001, loss=math.nan).save_file(f"checkpoints/step-{number}.pt")
    fake.end(*("interrupted", ending) * (ending == "SIGTERM"))
    assert fake.path.read_text().count('"checkpoint"') < 5000
    assert [report_of()["verdict"][key] for key in ("checkpoint_step", "checkpoint")] == [
        5980,
        os.path.abspath("checkpoints/step-5980.pt"),
    ]


def test_nor_does_it_in_a_run_that_is_killed(start_script, records):
    script = """
        import os, sys, otel_train
        os.mkdir("checkpoints")
        for number in range(1, 5981):
            otel_train.traced_step(lambda: 1.0)()
            with otel_train.checkpoint(f"checkpoints/step-{number}.pt"):
                open(f"checkpoints/step-{number}.pt", "w").close()
        sys.stdin.readline()
    """
    running = start_script(script, instrumented=False)
    eventually(lambda: step_shown() == 5980 and any("step-5980" in each.read_text() for each in records.glob("*/*")))
    running.kill(), running.wait()
    assert report_of()["verdict"]["checkpoint"] == str(records.parent / "checkpoints/step-5980.pt")


def test_a_record_that_is_deleted_is_begun_again_and_a_watch_ends(start_script, records):
    running = start_script(ON_REQUEST, instrumented=False)
    running.say(25), running.read_line()
    eventually(lambda: step_shown() == 25)
    arguments = [sys.executable, "-m", "otel_train", "report", "--watch"]
    watching = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert watching.stdout.readline()
    shutil.rmtree(records)
    assert "has been deleted" in watching.communicate(timeout=60)[1]
    assert watching.returncode == 2
    running.say(10)
    assert running.outcome().stderr.count("was deleted; it is begun again") == 1
    found = report_of()
    assert (found["state"], found["step"], found["samples"]) == ("completed", 35, 70)
    assert ["deleted during the run" in each for each in found["missing"]] == [True]


def test_a_run_is_found_from_its_own_folder_and_from_its_project(rank, monkeypatch, tmp_path):
    folder = rank().train(7).end().path.parent
    monkeypatch.chdir(folder)
    for arguments in ["."], ["--dir", "."], ["--dir", folder], [tmp_path], ["--dir", tmp_path]:
        assert report_of(*arguments)["step"] == 7, arguments


def test_a_tilde_that_the_shell_left_is_the_home_folder(rank, records, monkeypatch, tmp_path):
    rank().train(7).end()
    (tmp_path / "home").mkdir()
    records.rename(tmp_path / "home" / "runs")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    command("report", "--dir=~/runs", "--html=~/r.html")
    assert (tmp_path / "home" / "r.html").exists()
    assert report_of("~/runs")["step"] == 7


def test_an_archive_is_to_be_unpacked(rank, tmp_path):
    path = rank().train(7).end().path
    (tmp_path / "rank-0.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    with tarfile.open("run.tar", "w") as tar, zipfile.ZipFile("run.zip", "w") as zipped:
        tar.add(path, path.name), zipped.write(path, path.name)
    path.unlink()
    shutil.copy("rank-0.jsonl.gz", path.parent)
    for name in "rank-0.jsonl.gz", "run.tar", "run.zip", path.parent:
        assert "unpack it first" in command("report", name, code=2)[1]


@pytest.mark.subprocess
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("arguments", [["report", "--json"], ["report"], ["list", "--csv"]], ids=" ".join)
def test_a_full_disk_is_one_line_and_a_closed_pipe_is_silent_and_neither_is_a_failed_gate(rank, arguments):
    rank().train(7).end()
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        for stdout, said in (full, "otel-train: the output can't be written: No space left on device\n"), (closed, ""):
            outcome = subprocess.run(
                [sys.executable, "-m", "otel_train", *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True
            )
            assert (outcome.returncode, outcome.stderr) == (2, said)


def test_what_a_later_release_adds_to_a_record_is_ignored(rank):
    path = rank().train(20).checkpoint().end().path
    before = report_of()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines = [[*line, 0.5, {"new": 1}] if isinstance(line, list) else line | {"new": 1} for line in lines]
    lines.insert(3, {"type": "new", "time": 1})
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert report_of() == before
    assert (before["step"], before["missing"]) == (20, [])
