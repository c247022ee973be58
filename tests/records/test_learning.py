"""Curves, the best checkpoint, overfitting and `export`."""

import csv
import io
import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
from support.fake_record import command, report_of

from otel_train._internal.diagnosis.learning.overfitting import overfitting
from otel_train._internal.records.curves import Curve

VALIDATION = [0.9, 0.7, 0.6, 0.55, 0.58, 0.66, 0.75, 0.85]


def exported(*arguments):
    return list(csv.DictReader(io.StringIO(command("export", "--csv", *arguments)[0])))


@pytest.fixture
def overfit(rank):
    fake = rank()
    for epoch, value in enumerate(VALIDATION, 1):
        fake.train(10, loss=1 / epoch).evaluate(1)
        fake.log({"val/loss": value, "val/acc": epoch / 10, "entropy": -epoch}).save_file(f"epoch-{epoch}.pt")
    return fake.end()


def test_each_value_has_its_last_and_its_extremes(overfit):
    found = report_of()
    keys = "last", "min", "min_step", "max", "max_step", "best"
    assert {name: [each[key] for key in keys] for name, each in found["scalars"].items()} == {
        "loss": [0.125, 0.125, 71, 1, 1, 0.125],
        "val/loss": [0.85, 0.55, 40, 0.9, 10, 0.55],
        "val/acc": [0.8, 0.1, 10, 0.8, 80, 0.8],
        "learning_rate": [0.1, 0.1, 1, 0.1, 1, None],
        "entropy": [-8, -8, 80, -1, 10, None],
    }
    assert ["val/loss", "0.85", "0.55", "at", "step", "40"] in map(str.split, command("report")[0].splitlines())


def test_the_best_checkpoint_is_one_that_is_still_there(overfit):
    def best(*arguments):
        found = report_of(*arguments)["best_checkpoint"]
        return found and (Path(found["path"]).name, found["step"], found["value"])

    assert best() == ("epoch-4.pt", 40, 0.55)
    assert best("--metric", " Val_Acc ") == ("epoch-8.pt", 80, 0.8)
    assert best("--metric", "entropy", "--mode", "MAX") == ("epoch-1.pt", 10, -1)
    os.rename("epoch-4.pt", "best.pt")
    assert best() == ("best.pt", 40, 0.55)
    os.remove("best.pt")
    assert best() == ("epoch-5.pt", 50, 0.58)
    for path in Path().glob("*.pt"):
        path.unlink()
    assert best() is None
    assert "No best checkpoint: no file that can be found" in command("report")[0]


def test_a_file_that_is_saved_over_has_the_last_value_and_bad_weights_are_never_best(rank):
    fake = rank()
    for value in 0.5, 0.2, 0.4:
        fake.train(5).log({"val_loss": value}).save_file("last.pt").save_file("optimizer.pt")
    fake.train(5).log({"val_loss": 0.1}).save_file("bad.pt", finite=False).end()
    assert report_of()["best_checkpoint"] == {
        "path": os.path.abspath("last.pt"),
        "step": 15,
        "metric": "val_loss",
        "value": 0.4,
    }


def test_ranks_that_made_other_saves_than_rank_0_are_heard(rank):
    for number in range(4):
        fake = rank(rank=number, ranks=4).train(5).checkpoint("shared.pt").train(5)
        (fake.checkpoint("own.pt", finite=False) if number == 2 else fake).end()
    found = report_of()
    assert [each["step"] for each in found["checkpoints"]] == [5, 10]
    assert [found["verdict"][key] for key in ("kind", "step")] == ["diverged", 10]


def test_the_best_checkpoint_of_a_job_may_be_from_before_its_restart(rank):
    rank().train(20).log({"val_loss": 0.3}).save_file("first.pt").train(5)
    later = rank(id="b", at=100, start_step=20).load(os.path.abspath("first.pt")).train(20)
    later.log({"val_loss": 0.4}).save_file("second.pt").end()
    found = report_of()
    assert (found["best_checkpoint"]["step"], found["scalars"]["val_loss"]["min_step"]) == (20, 20)


def test_an_unknown_metric_gets_the_known_ones_and_a_doubtful_one_asks_for_a_mode(overfit):
    for name in "report", "list", "export":
        message = command(name, "--metric", "val/los", code=2)[1]
        assert all(known in message for known in ("no metric 'val/los'", "val/loss", "val/acc", "entropy"))
    assert "give --mode" in command("report", "--metric", "entropy", code=2)[1]


def test_overfitting_is_said_and_is_no_verdict(overfit):
    found = report_of()
    assert (found["verdict"]["kind"], found["overfitting"]["best_step"]) == ("healthy", 40)
    assert "val/loss rose from 0.55 at step 40 to 0.85, while the training loss fell" in command("report")[0]


@pytest.mark.parametrize(
    ("validation", "training", "least", "most"),
    [
        (lambda x: 0.5 + 0.5 * np.exp(-9 * x), lambda x: np.exp(-x), 0, 0.02),  # it levels off
        (lambda x: 0.5 + 2 * (x - 0.4) ** 2, lambda x: np.ones_like(x), 0, 0.02),  # training is stuck too
        (lambda x: 0.5 + 2 * (x - 0.4) ** 2, lambda x: np.exp(-x), 0.95, 1),
    ],
)
def test_noise_is_not_taken_for_overfitting(validation, training, least, most):
    chance, steps, said = np.random.default_rng(0), np.arange(1.0, 1001), []
    for count in [10, 20, 50] * 100:
        at = np.linspace(0, 1000, count + 1)[1:]
        held_out = Curve(at, at, validation(at / 1000) + chance.normal(0, 0.02, count))
        loss = Curve(steps, steps, training(steps / 1000) + chance.normal(0, 0.1, 1000))
        said.append(overfitting("val_loss", "min", held_out, loss) is not None)
    assert least <= np.mean(said) <= most


def test_a_long_run_keeps_its_spike_its_dip_and_its_end_and_a_killed_one_too(rank):
    fake, chance = rank(start_step=1000), random.Random(0).random
    for step in range(1001, 21_001):
        fake.step(0.001, loss={15_321: 7.5, 17_777: 0.25, 21_000: 1.125}.get(step, 1 + chance() / 10))
        if step % 500 == 0:
            fake.tick()
    fake.spend(300), fake.tick()
    for _ in "killed", "completed":
        rows = {int(row["step"]): float(row["value"]) for row in exported("--metric", "loss")}
        assert [rows[step] for step in (15_321, 17_777, 21_000)] == [7.5, 0.25, 1.125]
        assert 2000 < len(rows) < 5000
        (listed,) = json.loads(command("list", "--json")[0])
        assert [listed["scalars"]["loss"][key] for key in ("max_step", "min_step", "last")] == [15_321, 17_777, 1.125]
        fake.end()


def test_export_is_tidy_and_a_name_stays_text(rank):
    rank(id="first").train(2, loss=-0.5).log({"=SUM(A1),\x1b": 3, "loss": 4}).train(1, loss=math.nan).end()
    rank(id="second", at=9).train(1).end()
    rows = [list(row.values()) for row in exported("first") if row["name"] != "learning_rate"]
    assert rows == [
        ["first", "1", "1.0", "loss", "-0.5"],
        ["first", "2", "2.0", "loss", "-0.5"],
        ["first", "3", "3.0", "loss", ""],
        ["first", "2", "2.0", "'=SUM(A1),\\x1b", "3.0"],
        ["first", "2", "2.0", "logged/loss", "4.0"],
    ]
    assert [{row["run_id"] for row in exported(*runs)} for runs in ([], ["toy"])] == [{"second"}, {"first", "second"}]
    line = command("export", "--jsonl", "--metric", "loss")[0]
    assert json.loads(line) == {"run_id": "second", "step": 1, "time": 1, "name": "loss", "value": 1}


def test_a_value_that_only_one_rank_has_is_shown_with_that_rank(rank):
    rank(ranks=2).train(8, loss=None).end()
    rank(ranks=2, rank=1).train(8, loss=2.0).end()
    assert {name: each["rank"] for name, each in report_of()["scalars"].items()} == {"loss": 1, "learning_rate": 0}


def test_a_record_of_the_first_release_shows_what_it_has():
    """Its script logged a loss of 1 / step, and the other values in each of three epochs of five steps."""
    folder = Path(__file__).with_name("version_1_values")
    found, values = report_of(folder), {}
    for row in exported(folder):
        values.setdefault(row["name"], []).append(float(row["value"]))
    assert values == {
        "loss": pytest.approx([1 / step for step in range(1, 16)]),
        "learning_rate": pytest.approx([0.1, 0.1 / 2, 0.1 / 3]),
        "accuracy": [0.25, 0.5, 0.75],
        "val_loss": [0.9, 0.5, 0.7],
    }
    assert [found["scalars"]["val_loss"][key] for key in ("last", "best", "exact")] == [0.7, 0.5, False]
    assert [each["scalars"] for each in found["epochs"]] == [{"accuracy": each} for each in (0.25, 0.5, 0.75)]
    assert json.loads(command("list", folder, "--metric", "val_loss", "--json")[0])[0]["best"] == 0.5


def test_a_step_with_several_values_names_no_checkpoint_unless_they_are_the_same(rank):
    fake = rank().train(5).log({"val_loss": 0.5}).log({"val_loss": 0.5}).save_file("whole.pt")
    fake.train(5).log({"val_loss": 0.9}).log({"val_loss": 0.1}).save_file("by-batch.pt").end()
    assert report_of()["best_checkpoint"]["step"] == 5


@pytest.mark.parametrize("others", ["layer/{}/norm", "val/class_{}/acc", "val/loss_{}"])
def test_no_number_of_other_names_costs_the_validation_loss(rank, others):
    fake = rank().train(10).log({others.format(number): 1.0 for number in range(300)})
    fake.log({"val/loss": 0.5}).save_file("a.pt").end()
    found = report_of()
    assert (found["metric"], found["best_checkpoint"]["value"], len(found["scalars"]) < 245) == ("val/loss", 0.5, True)


@pytest.mark.parametrize(("every", "saves_first", "is_killed"), [(1, False, False), (3, True, False), (1, False, True)])
@pytest.mark.any_release
def test_no_number_of_saves_costs_the_best_one(rank, every, saves_first, is_killed):
    fake = rank(start_step=50)
    for step in range(51, 4051):
        fake.step(0.01)
        if saves_first and step % every == 0:
            fake.save_file(f"{step}.pt")
        fake.log({"val/loss": 1 + abs(step - 3001) / 1000})
        if not saves_first:
            fake.save_file(f"{step}.pt")
        if step % 100 == 0:
            fake.tick()
    fake.train(1, seconds=5) if is_killed else fake.end()
    best = report_of()["best_checkpoint"]
    assert (Path(best["path"]).name, best["value"]) == (("3001.pt", 1) if every == 1 else ("3000.pt", 1.001))


def test_a_secret_in_a_record_of_the_first_release_is_withheld_when_it_is_read(tmp_path):
    old = Path(__file__).with_name("version_1_values").joinpath("rank-0.jsonl").read_text()
    values = {"lr": 0.1, "model": "gpt2", "db": "mysql://ada:Madeup1@db/x", "hub_token": "Madeup2"}
    (tmp_path / "rank-0.jsonl").write_text(old + json.dumps({"type": "hyperparameters", "values": values}) + "\n")
    assert report_of(tmp_path)["hyperparameters"] == values | {"db": "mysql://db/x", "hub_token": "[withheld]"}


@pytest.mark.parametrize("batches", [2, 400])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_score_that_is_logged_for_each_batch_is_the_mean_of_each_evaluation(rank, batches, is_killed):
    fake, means = rank(), [0.9, 0.5, 0.6, 0.7, 0.8, 0.9]
    for evaluation, mean in enumerate(means):
        fake.train(10)
        for batch in range(batches):  # the later ones have the luckiest batches
            fake.log({"val/loss": mean + (-1) ** batch * evaluation * 0.15})
        fake.save_file(f"{evaluation}.pt")
    fake.train(30).log({"val/loss": 0.01}).spend(300)
    fake.tick() if is_killed else fake.log({"val/loss": 1.99}).end()
    found = report_of()
    assert [found["scalars"]["val/loss"][key] for key in ("best", "best_step", "mean_of_batches")] == [0.5, 20, True]
    assert Path(found["best_checkpoint"]["path"]).name == "1.pt"
    assert [float(row["value"]) for row in exported("--metric", "val/loss")] == means + [1] * (not is_killed)


def test_the_batches_in_a_record_with_no_means_are_averaged_too(rank):
    fake = rank()
    for values in (0.5, 0.7), (0.1, 1.3):
        fake.train(10).log({"val/loss": values[0]}).log({"val/loss": values[1]})
    text = fake.end().path.read_text().replace(',"has_means":true', "")
    fake.path.write_text(text.replace("<mean>val/loss", "other"))
    assert [report_of()["scalars"]["val/loss"][key] for key in ("best", "best_step")] == [0.6, 10]


def test_saves_between_evaluations_are_not_judged_and_the_nearest_to_the_best_value_is_named(rank):
    fake = rank()
    for step in range(2, 42, 2):
        fake.train(2).log({"val/loss": 1 + abs(step - 12) / 100} if step % 4 == 0 else {})
        if step % 10 == 0:
            fake.save_file(f"s{step}.pt")
    fake.end()
    found, text = report_of(), command("report")[0]
    assert (found["judged_checkpoint_steps"], found["best_checkpoint"]["step"]) == ([20, 40], 20)
    assert found["nearest_checkpoint"] == {"path": os.path.abspath("s10.pt"), "step": 10}
    assert "Only 2 of 4 saves can be judged" in text
    assert "The best val/loss, 1, was at step 12. The nearest save is" in text


def test_a_job_of_two_ranks_has_one_last_loss(rank):
    for number in range(2):
        rank(rank=number, ranks=2).train(9, loss=1 + number).end()
    assert [row[1] for row in map(str.split, command("report")[0].splitlines()) if row[:1] == ["loss"]] == ["1.5"] * 2
