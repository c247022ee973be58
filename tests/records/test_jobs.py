"""A job of several attempts is one curve, one numbering, one cost and one row."""

import csv
import io
import json
import math
import os
import shutil
from pathlib import Path

import pytest
from support.fake_record import command, report_of

from otel_train._internal.core.saves.files import stamp_of
from otel_train._internal.records.job import choosing


def validation(step):
    return 1 + abs(step - 10) / 100


def train(fake, first, last, worse=0.0):
    """Evaluates and saves every ten steps."""
    for step in range(first, last + 1):
        fake.train(1, loss=100 / step + worse)
        if step % 10 == 0:
            fake.log({"val_loss": validation(step) + worse}).save_file(f"s{step}.pt")
    return fake


def copied_later(source, target):
    os.utime(shutil.copy(source, target), (2e9, 2e9))


def listed(*arguments):
    return json.loads(command(*arguments, "--json")[0])


def exported(*arguments):
    return list(csv.DictReader(io.StringIO(command("export", "--metric", "loss", *arguments)[0])))


@pytest.fixture(params=[40, None], ids=["goes on counting", "counts afresh"])
def resumed(request, rank):
    first = train(rank(price_per_hour=3600, total_steps=80), 1, 40)
    train(first, 41, 44, worse=-2).end("interrupted", "SIGTERM")
    second = rank(id="b", at=1000, start_step=request.param, price_per_hour=7200, total_steps=80)
    return train(second.load(os.path.abspath("s40.pt")), 41, 60)


def test_the_report_is_of_the_whole_job(resumed):
    train(resumed, 61, 80).end()
    found = report_of()
    assert [found[key] for key in ("step", "steps", "elapsed_seconds", "cost")] == [80, 84, 84, 44 + 2 * 40]
    assert (found["verdict"]["kind"], found["planned_steps"]) == ("healthy", 80)
    assert [found["scalars"]["val_loss"][key] for key in ("best", "best_step")] == [1, 10]
    assert [found["scalars"]["loss"][key] for key in ("min", "min_step")] == [1.25, 80]
    assert Path(found["best_checkpoint"]["path"]).name == "s10.pt"
    assert [(Path(each["path"]).name, each["step"]) for each in found["checkpoints"]] == [
        (f"s{step}.pt", step) for step in range(10, 81, 10)
    ]
    assert "84 taken in 2 attempts, 4 thrown away" in command("report")[0]


def test_a_verdict_its_words_and_its_checkpoint_have_the_jobs_steps(resumed):
    resumed.train(3, loss=1.6).train(1, loss=math.nan).end()
    found = report_of()
    assert [found["verdict"][key] for key in ("headline", "checkpoint_step")] == ["Diverged at step 64", 60]
    assert all(words in found["anomalies"][0]["text"] for words in ("at step 64 ", "s60.pt, from step 60"))


def test_the_time_left_is_to_the_jobs_end(resumed):
    resumed.end("interrupted", "SIGTERM")
    assert [report_of()[key] for key in ("remaining_seconds", "projected_cost")] == pytest.approx([20, 124], rel=0.01)


def test_one_attempt_can_be_asked_for(resumed):
    resumed.end()
    asked = ["a"], ["--attempt", "1"], ["b", "--attempt", " Last "], ["toy"]
    assert [[report_of(*each)[key] for key in ("id", "attempt", "steps")] for each in asked] == [
        ["a", 1, 44],
        ["a", 1, 44],
        ["b", 2, 20],
        ["b", None, 64],
    ]
    assert "there is no attempt 3: toy (b) has had 2 attempts" in command("report", "--attempt", 3, code=2)[1]
    assert [each["verdict"] for each in listed("list", "--attempt", "all")] == ["preempted", "stopped_early"]
    for arguments in ["--attempt", "all"], ["a", "b"], []:
        assert [(each["id"], each["steps"]) for each in listed("compare", *arguments)] == [("a", 44), ("b", 20)]


def test_export_has_each_step_once_and_says_what_it_left_out(resumed):
    resumed.end()
    rows = [(row["run_id"], int(row["step"]), float(row["time"]), float(row["value"])) for row in exported()]
    assert rows == [("b", step, step + 4 * (step > 40), pytest.approx(100 / step)) for step in range(1, 61)]
    assert "left out 4 steps that a restart threw away" in command("export")[1]
    thrown_away = [
        (row["attempt"], row["step"]) for row in exported("--attempt", "all") if row["thrown_away"] == "True"
    ]
    assert thrown_away == [("1", str(step)) for step in range(41, 45)]


def test_a_sweep_has_one_row_for_it_with_the_time_and_cost_of_all_its_attempts(resumed, rank):
    resumed.log({"val_acc": 0.9}).end()
    rank(id="other", name="other", at=5000).train(7).log({"val_acc": 0.95}).end()
    assert [(each["id"], each["attempts"]) for each in listed("list")] == [("b", 2), ("other", 1)]
    rows = listed("compare", "--metric", "val_acc", "--target", "0.9")
    assert [rows[1][key] for key in ("target_step", "target_seconds", "target_cost")] == [60, 64, 44 + 2 * 20]
    assert [each["id"] for each in listed("compare")] == ["b", "other"]


def test_overfitting_is_judged_from_the_jobs_best_value(rank):
    def learn(fake, steps):
        for step in steps:
            fake.train(10, loss=3 - step / 40).log({"val_loss": validation(step)}).checkpoint()
        return fake

    learn(rank(), range(10, 41, 10)).train(4)
    learn(rank(id="b", at=100, start_step=40).load(), range(50, 81, 10)).end()
    assert [report_of()["overfitting"][key] for key in ("best", "best_step", "last_step")] == [1, 10, 80]


def test_a_nan_that_was_thrown_away_is_shown_as_such_and_marks_no_list(rank):
    train(rank(), 1, 20).train(5, loss=math.nan).end("failed", "ValueError")
    train(rank(id="b", at=100, start_step=20).load(os.path.abspath("s20.pt")), 21, 30).end()
    found = report_of()
    assert [each["verdict"] for each in found["job"]["runs"]] == ["diverged", "healthy"]
    assert (found["anomalies"][0]["thrown_away"], listed("list")[0]["verdict"]) == (True, "healthy")


def test_each_attempt_that_counts_afresh_goes_on_from_the_save_that_it_loaded(rank):
    train(rank(), 1, 25)
    train(rank(id="b", at=100).load(os.path.abspath("s20.pt")), 21, 47)
    rank(id="c", at=200).load(os.path.abspath("s10.pt")).train(3, loss=99)
    train(rank(id="d", at=300).load(os.path.abspath("s30.pt")), 31, 50).end()
    assert [float(row["value"]) for row in exported()] == pytest.approx([100 / step for step in range(1, 51)])
    assert [each["repeated_steps"] for each in report_of()["job"]["runs"]] == [5, 17, 3, 0]


def test_an_attempt_that_has_not_trained_throws_nothing_away(rank):
    train(rank(launched=("7", None)), 1, 25)
    rank(id="b", at=100, launched=("7", 1)).end("failed", "ImportError")
    assert (report_of()["step"], len(exported())) == (25, 25)
    train(rank(id="c", at=200, start_step=20, launched=("7", 2)), 21, 30).end()
    assert [int(row["step"]) for row in exported()] == list(range(1, 31))


def test_a_save_from_steps_that_were_thrown_away_may_be_the_best_unless_it_was_written_over(rank):
    train(rank(), 1, 20).train(5).log({"val_loss": 0.5}).save_file("best.pt").end("interrupted", "SIGTERM")
    second = rank(id="b", at=100, start_step=20).load(os.path.abspath("s20.pt")).train(5).log({"val_loss": 2}).tick()
    assert "best.pt, from step 25, in steps of attempt 1 that were thrown away" in command("report")[0]
    second.save_file("best.pt").end()
    assert Path(report_of()["best_checkpoint"]["path"]).name == "s10.pt"


def test_a_run_that_is_killed_just_after_a_save_is_joined_though_its_record_lacks_the_save(rank):
    rank().train(10).checkpoint("out/10.pt").train(8)
    rank(id="b", at=100, start_step=20).load("elsewhere/20.pt").train(5).end()
    rank(id="c", at=200, start_step=20).load("out/20.pt").train(5).end()
    assert [each["attempts"] for each in listed("list")] == [1, 2]


@pytest.mark.parametrize("run_id", ["a", "b"], ids=["one id", "two ids"])
@pytest.mark.parametrize(("move", "attempts", "step"), [(os.replace, 2, 25), (copied_later, 1, 5)])
def test_a_run_that_counts_afresh_is_numbered_from_a_renamed_save_and_not_from_a_guess(
    rank, run_id, move, attempts, step
):
    rank().train(20).save_file("last.tmp").train(5).end("interrupted", "SIGTERM")
    move("last.tmp", "last.pt")
    second = rank(id=run_id, at=100)
    second.checkpoint(os.path.abspath("last.pt"), operation="load", stamp=stamp_of("last.pt", True)).train(5).end()
    assert [listed("list")[-1][key] for key in ("attempts", "step")] == [attempts, step]


@pytest.mark.parametrize(("planned", "attempts"), [(25, 1), (100, 2)])
def test_a_run_that_stopped_early_is_resumed_and_one_that_finished_is_fine_tuned(rank, planned, attempts):
    rank(total_steps=planned).train(20).checkpoint().train(5).end()
    rank(id="b", at=100).load().train(5).end()
    assert listed("list")[-1]["attempts"] == attempts


def test_the_data_of_steps_that_were_thrown_away_is_not_compared(rank):
    def fed(fake, inputs):
        fake.append(json.dumps({"type": "fingerprints", "key": "k", "inputs": inputs}).encode() + b"\n")

    fed(rank(id="straight", name="other").train(40).end(), {16: "p", 24: "q", 32: "r"})
    fed(rank(at=100).train(20).checkpoint().train(5).tick(), {16: "p", 24: "thrown away"})
    fed(rank(id="b", at=200, start_step=20).load().train(20).end(), {4: "q", 12: "shuffled anew"})
    assert listed("compare", "straight", "b")[1]["data_differs_by_step"] == 32


def test_the_learning_rate_of_a_job_is_the_one_that_it_began_with(rank):
    first, second = rank(), rank(id="b", at=100, start_step=20)
    first.run.trained.hyperparameters, second.run.trained.hyperparameters = (
        {"optimizer.0.lr": 1},
        {"optimizer.0.lr": 0.3},
    )
    first.train(20).checkpoint().tick(), second.load().train(5).end()
    assert report_of()["hyperparameters"] == {"optimizer.0.lr": 1}


def test_a_run_that_is_too_large_for_a_list_has_no_verdict_there_unless_it_diverged(rank, monkeypatch):
    monkeypatch.setattr(choosing, "_MAX_OUTLINED_BYTES", 1)
    for number in range(2):
        rank(rank=number, ranks=2).train(9).end()
        rank(id="b", at=99, rank=number, ranks=2).train(9).train(1, loss=math.nan).end()
    assert [each["verdict"] for each in listed("list")] == [None, "diverged"]
    assert "too large to judge in a list: a;" in command("list")[1]
