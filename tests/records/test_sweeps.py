"""Which run won, and why another was slower."""

import csv
import io
import json
import math

import pytest
from support.fake_record import command

from otel_train._internal.core.facts import Script

# The options, the validation loss every ten steps, and the wait for data in a step of one second more.
TRIALS = {
    "slow": ({"lr": 1e-4, "model.norm": "batch", "amp": True}, [0.9, 0.8, 0.7], 0.5),
    "good": ({"lr": 1e-3, "model.norm": "layer", "amp": False}, [0.7, 0.5, 0.4], 0.0),
    "wild": ({"lr": 1e-2, "model.norm": "layer", "amp": True}, [0.3, 0.6, 2.0], 0.0),
    "mute": ({"lr": 0.1, "model.norm": "none"}, [], 0.0),
}


@pytest.fixture(autouse=True)
def trials(rank):
    for at, (name, (options, values, data)) in enumerate(TRIALS.items()):
        fake = rank(id=name, at=100 * at, price_per_hour=36)
        fake.run.script = Script({**options, "epochs": 3})
        fake.run.trained.hyperparameters = {"optimizer.0.lr": options["lr"]}
        for value in values or [None]:
            fake.train(10, data=data).log({"val_loss": value} if value else {})
        fake.end()


def shown(*arguments, key="id"):
    return [run[key] for run in json.loads(command(*arguments, "--json")[0])]


@pytest.mark.parametrize("name", ["list", "compare"])
def test_runs_are_ranked_and_those_without_the_metric_come_last(name):
    assert shown(name, "--metric", "val_loss") == ["wild", "good", "slow", "mute"]
    assert shown(name, "--metric", "val_loss", "--last", key="last") == [0.4, 0.7, 2.0, None]
    assert shown(name, "--metric", "val_loss", "--mode", "max") == ["wild", "slow", "good", "mute"]
    assert shown(name, "--metric", "cost", key="best") == pytest.approx([0.1, 0.3, 0.3, 0.45])


def test_only_the_hyperparameters_that_differ_are_shown():
    heading, first, *_ = map(str.split, command("list", "--metric", "val_loss")[0].splitlines())
    assert (heading[-3:], first[-3:]) == (["lr", "model.norm", "amp"], ["0.01", "layer", "True"])
    rows = list(csv.DictReader(io.StringIO(command("list", "--where", "norm=layer", "--csv")[0])))
    assert [{name: row[name] for name in row if name.startswith("hyper")} for row in rows] == [
        {"hyperparameter.lr": "0.001", "hyperparameter.amp": "False"},
        {"hyperparameter.lr": "0.01", "hyperparameter.amp": "True"},
    ]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["lr=1e-3"], "good"),
        ([" LR == '0.0010' "], "good"),
        (["lr=0.1,1e-4"], "slow mute"),
        (["lr>=1e-3", "amp=true"], "wild"),
        (["model.norm!=Layer"], "slow mute"),
        (["amp=none"], "mute"),
    ],
)
def test_runs_are_filtered_by_their_hyperparameters(conditions, expected):
    assert shown("list", *(part for each in conditions for part in ("--where", each))) == expected.split()


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("rate=1", "the known ones are: optimizer.0.lr, lr, model.norm"),
        ("lr=5", "no run has lr=5; the values are: 0.0001, 0.001, 0.01, 0.1"),
        ("lr<small", "expected a number after <"),
        ("lr", "expected a hyperparameter and its value"),
    ],
)
def test_a_filter_that_fits_nothing_says_why(condition, message):
    assert message in command("list", "--where", condition, code=2)[1]


def test_compare_gives_the_time_and_money_to_reach_a_loss():
    arguments = "compare", "good", "slow", "mute"
    assert shown(*arguments, "--target", "0.75", key="target_seconds") == [10, 45, None]
    assert shown(*arguments, "--target", "0.5", key="target_cost") == [pytest.approx(0.2), None, None]
    assert shown(*arguments, key="target") == [0.7] * 3
    assert "not reached" in command(*arguments, "--target", "0.5")[0]


def test_the_phase_that_accounts_for_a_slowdown_is_named_only_where_one_does(rank):
    assert shown("compare", "good", "slow", "wild", key="slowdown_phase") == [None, "data", None]
    assert (
        "50.0% slower than good, most of it in data"
        in command("compare", "good", "slow", "--max-slowdown=9", code=1)[1]
    )
    rank(id="all-over").train(30, 1.3, data=0.2, other=0.2).end()
    assert shown("compare", "good", "all-over", key="slowdown_phase") == [None, None]
    rank(id="small", samples_per_step=8).train(30, 1.0, data=1.0).end()
    rank(id="large", samples_per_step=16).train(30, 2.0, data=1.0).end()
    assert shown("compare", "large", "small", key="slowdown_phase") == [None, "data"]


@pytest.mark.parametrize("name", ["list", "compare"])
def test_a_diverged_run_is_marked_and_does_not_win(rank, name):
    rank(id="blown", at=900).train(10).log({"val_loss": 0.01}).train(1, loss=math.nan).end()
    assert shown(name, "--metric", "val_loss") == ["wild", "good", "slow", "blown", "mute"]
    assert shown(name, "--metric", "val_loss", key="verdict") == [
        "healthy",
        "healthy",
        "input_bound",
        "diverged",
        "healthy",
    ]
    assert "diverged" in command(name, "--metric", "val_loss")[0]


def test_runs_of_one_name_are_headed_by_what_differs():
    assert command("compare", "good", "wild")[0].split()[:4] == ["toy", "lr=0.001", "toy", "lr=0.01"]


@pytest.mark.parametrize("steps", [200, 5000])
def test_the_training_loss_ranks_by_its_mean_and_not_by_its_luckiest_batch_or_its_extremes(rank, steps):
    patterns = {"steady": [1.0], "lucky": [0.1] + [1.2] * 9, "spiky": [4.5] + [0.5] * 9}
    for at, (name, losses) in enumerate(patterns.items()):
        fake = rank(id=name, name="noisy", at=1000 + 100 * at)
        for step in range(steps):
            fake.step(0.001, loss=losses[step % len(losses)])
            if step % 50 == 49:
                fake.tick()
        fake.end()
    assert shown("list", "noisy", "--metric", "loss") == ["spiky", "steady", "lucky"]
    assert shown("list", "noisy", key="best") == pytest.approx([1.0, 1.09, 0.9], rel=0.01)
    assert "best smoothed loss" in command("list", "noisy")[0]
    assert shown("compare", "lucky", "spiky", "--target", "0.95", key="target_step")[0] is None
