"""From a rise of the loss to the verdict and the checkpoint. `tests/core/test_course.py` has the rule itself."""

import json
import math
from pathlib import Path

import pytest
from support.fake_record import report_of

from otel_train._internal.core.facts import Optimizer


def follow(fake, losses, seconds=1.0, save_every=50):
    for step, loss in enumerate(losses, 1):
        fake.step(seconds, loss)
        if step % save_every == 0:
            fake.tick().save_file(f"s{step}.pt")
    return fake


def verdict():
    found = report_of()["verdict"]
    return found["kind"], found["step"], found["checkpoint"] and Path(found["checkpoint"]).name


@pytest.mark.parametrize("seconds", [1e-4, 0.05, 30])
def test_the_same_losses_get_the_same_verdict_at_any_speed(rank, seconds):
    follow(rank(), [3] * 120 + [12] * 100, seconds).end()
    assert verdict() == ("diverged", 121, "s100.pt")


BLOW_UP = [1.0] * 320 + [1.5**step for step in range(2, 200)] + [math.nan] * 40


def test_the_onset_is_before_the_first_nan_and_so_is_the_checkpoint_in_the_report_and_the_event(rank):
    follow(rank(), BLOW_UP).end()
    assert verdict() == ("diverged", 321, "s300.pt")
    (event,) = [each for each in report_of()["anomalies"] if each["name"] == "training.nonfinite"]
    assert "step 519 on rank 0, after a rise of the loss from step 321" in event["text"]
    assert event["text"].endswith("s300.pt, from step 300")


def test_the_rank_that_overflows_first_is_not_blamed_for_a_rise_of_all(rank):
    follow(rank(ranks=2), BLOW_UP).end(), follow(rank(rank=1, ranks=2), [*BLOW_UP[:510], math.inf]).end()
    assert (verdict()[:2], report_of()["verdict"]["ranks"]) == (("diverged", 321), [])


def test_a_rise_on_one_rank_of_three_is_no_divergence(rank):
    for number in range(3):
        follow(rank(rank=number, ranks=3), [3] * 100 + [12 if number == 1 else 3] * 100).end()
    assert verdict()[0] == "healthy"


def test_a_rise_too_young_to_judge_is_no_all_clear_and_its_saves_are_passed_over(rank):
    follow(rank(), [3] * 145 + [30] * 10).end("interrupted", "SIGTERM")
    assert verdict() == ("preempted", 155, "s100.pt")
    check = report_of()["checks"]["diverged"]
    assert (check["status"], "since step 146" in check["reason"]) == ("not_checked", True)


def test_a_save_from_a_blow_up_that_has_passed_is_not_recommended(rank):
    follow(rank(), [3] * 140 + [300] * 15 + [3] * 40).end("interrupted", "SIGTERM")
    assert verdict() == ("preempted", 195, "s100.pt")


@pytest.mark.parametrize("kind", ["rollouts", "two optimizers"])
def test_a_policys_or_an_adversarys_loss_may_grow(rank, kind):
    fake, other = rank(), Optimizer("fake")
    for step in range(300):
        if kind == "rollouts":
            fake.emit.rollout_begin(fake.now), fake.emit.rollout_end(fake.spend(1)[1], None)
        fake.forward(0.1), fake.backward(0.1, 1 + step / 10)
        fake.emit.update(*fake.spend(0.1), fake.optimizer, 1 + (kind != "rollouts"), [0.1])
        if kind != "rollouts":
            fake.forward(0.1), fake.backward(0.1, 1.0), fake.emit.update(*fake.spend(0.1), other, 2, [0.1])
    fake.end()
    assert report_of()["checks"]["diverged"]["status"] == "passed"


@pytest.mark.parametrize(("losses", "expected"), [(BLOW_UP, 321), ([3] * 120 + [12] * 100, 121), ([3] * 200, None)])
def test_a_record_with_no_judgement_of_its_own_is_judged_from_its_curve(rank, losses, expected):
    path = follow(rank(), losses).end().path
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for line in filter(lambda each: isinstance(each, dict), lines):
        for key in "judges_loss", "rise", "in_a_rise":
            line.pop(key, None)
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    assert verdict()[:2] == ("diverged" if expected else "healthy", expected)
