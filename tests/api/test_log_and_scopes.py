import math
from decimal import Decimal

import numpy as np
import pytest
import torch

import otel_train

train = otel_train.traced_step(lambda loss=1.0: loss, samples=1)


def test_log_takes_any_number_under_any_name(finish):
    train()
    numbers = {
        "val/acc@1": np.float32(0.5),
        "précision 😀": torch.tensor([0.25], requires_grad=True),
        "half": torch.tensor(2.0, dtype=torch.bfloat16),
        "huge": 2**70,
        "flag": np.bool_(True),
        "array": np.array(3),
        "money": Decimal("1.5"),
        7: 7,
    }
    otel_train.log({**numbers, "nested": {"a": 1}, "\x1b[2J\udc80": 1, "gone": 1}, values=4)
    otel_train.log(gone=math.inf)
    assert finish().scalars == {
        "val/acc@1": 0.5,
        "précision 😀": 0.25,
        "half": 2,
        "huge": 2**70,
        "flag": 1,
        "array": 3,
        "money": 1.5,
        "7": 7,
        "nested/a": 1,
        "\\x1b[2J\\udc80": 1,
        "values": 4,
    }


def test_what_is_no_number_is_skipped_with_one_warning(finish, capsys):
    train()
    for value in ["0.5", np.str_("1"), None, [1], np.ones(2), torch.ones(2), 1j, torch.tensor(1j), 10**400, object()]:
        otel_train.log(bad=value, good=1)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'bad'" in warning
    assert finish().scalars == {"good": 1}


def test_distinct_names_have_a_cap(finish, capsys):
    train()
    otel_train.log({f"name{number}": number for number in range(300)})
    otel_train.log(name0=-1)
    scalars = finish().scalars
    assert (len(scalars), scalars["name0"]) == (200, -1)
    assert capsys.readouterr().err.count("keeps 200 names") == 1


def test_known_names_go_to_their_own_gauges(finish):
    train()
    otel_train.log(loss=0.5, learning_rate=0.01, gradient_norm=2)
    seen = finish()
    assert [seen.value(f"training.{name}") for name in ("loss", "learning_rate", "gradient_norm")] == [0.5, 0.01, 2]
    assert (seen.scalars, seen.info["training.source.loss"]) == ({}, "log")


@pytest.mark.parametrize(
    ("reduction", "results"),
    [("mean", [3, 30]), ("sum", [9, 90]), ("min", [1, 10]), ("max", [6, 60]), ("last", [2, 20])],
)
def test_reductions_run_over_each_epoch(finish, reduction, results):
    for scale in (1, 10):
        with otel_train.epoch():
            for value in (1, 6, 2):
                train(float(value * scale))
                otel_train.log({"score": value * scale}, reduction=reduction)
    seen = finish()
    epochs = seen.spans("training.epoch")
    assert [epoch["training.scalar.score"] for epoch in epochs] == results
    assert [epoch["training.epoch.mean_loss"] for epoch in epochs] == [3, 30]
    assert seen.scalars == {"score": results[-1]}


def test_an_unknown_reduction_warns(finish, capsys):
    train()
    otel_train.log(score=1, reduction="median")
    assert "mean, sum, min, max, last" in capsys.readouterr().err
    assert finish().scalars == {}


def test_nothing_inside_an_evaluation_is_training(finish):
    train(1.0)
    for values in ([9.0], [4.0, 6.0]):
        with otel_train.evaluation():
            for value in values:
                otel_train.log(loss=train(value), reduction="mean")
    seen = finish()
    assert [seen.value(f"training.{name}") for name in ("steps", "samples", "loss")] == [1, 1, 1.0]
    assert seen.scalars == {"evaluation/loss": 5.0}


def test_scopes_nest_as_they_were_entered(finish, tmp_path):
    with otel_train.epoch():
        train(), train()
        with otel_train.evaluation(), otel_train.checkpoint(tmp_path):
            (tmp_path / "a").write_bytes(b"123")
            (tmp_path / "b").write_bytes(b"4567")
    seen = finish()
    run, epoch, evaluation, checkpoint = (
        seen.span(f"training.{name}") for name in ("run", "epoch", "evaluation", "checkpoint")
    )
    assert (epoch.parent, evaluation.parent, checkpoint.parent) == (run.id, epoch.id, evaluation.id)
    assert [step.parent for step in seen.spans("training.step")] == [epoch.id] * 2
    assert (epoch["training.epoch.number"], epoch["training.steps"]) == (1, 2)
    assert (checkpoint["training.checkpoint.size"], checkpoint["training.step.number"]) == (7, 2)
    assert seen.phases["evaluation"] == pytest.approx(evaluation.seconds - checkpoint.seconds, abs=1e-5)


def test_a_failed_checkpoint_passes_its_error_on_and_keeps_credentials_out(finish):
    train()
    with pytest.raises(TimeoutError), otel_train.checkpoint("s3://user:hunter2@bucket/model?signature=abc"):
        raise TimeoutError
    seen = finish()
    span = seen.span("training.checkpoint")
    assert (span.failed, span["training.checkpoint.path"]) == (True, "s3://bucket/model")
    assert seen.value("training.checkpoint.age") is None
