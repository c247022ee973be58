"""The ETA and the cost, on a fake clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_run import FakeRun

from otel_train._internal.core import facts

pytestmark = pytest.mark.any_release

approx = pytest.approx


def etas_and_truths(total, duration_of, pauses=()):
    """After each step: the ETA, and the time that really remained."""
    fake, taken = FakeRun(total_steps=total), []
    for step in range(1, total + 1):
        fake.step(duration_of(step))
        taken.append((fake.figures().remaining_time, fake.now))
        for pause, every, seconds in pauses:
            if step % every == 0:
                getattr(fake, pause)(seconds)
    return [(eta, fake.now - then) for eta, then in taken]


@settings(max_examples=40)
@given(
    total=st.integers(200, 500),
    pace=st.floats(0.01, 60),
    warm_up=st.lists(st.floats(1, 500), max_size=5),
    evaluation=st.tuples(st.integers(6, 19), st.floats(0, 100)),
    save=st.tuples(st.integers(6, 19), st.floats(0, 100)),
    seed=st.integers(),
)
def test_a_steady_run_is_within_5_percent_from_a_tenth_of_the_way_on(total, pace, warm_up, evaluation, save, seed):
    chance = random.Random(seed)

    def duration_of(step):
        return pace * (warm_up[step - 1] if step <= len(warm_up) else chance.uniform(0.96, 1.04))

    pauses = [("evaluate", evaluation[0], evaluation[1] * pace), ("save", save[0], save[1] * pace)]
    for eta, truth in etas_and_truths(total, duration_of, pauses)[total // 10 :]:
        assert eta == approx(truth, rel=0.05, abs=1e-6)


@settings(max_examples=20)
@given(pace=st.floats(0.5, 60), factor=st.sampled_from([0.3, 0.8, 1.2, 4]), change=st.integers(30, 300))
def test_a_change_of_pace_is_followed_within_20_steps_or_12_seconds(pace, factor, change):
    followed = change + max(20, round(12 / (pace * factor)))
    for eta, truth in etas_and_truths(400, lambda step: pace * (factor if step > change else 1))[followed:]:
        assert eta == approx(truth, rel=0.05, abs=1e-6)


def test_one_hang_is_no_change_of_pace():
    eta, truth = etas_and_truths(400, lambda step: 600 if step == 100 else 1)[110]
    assert eta == approx(truth)


def test_a_slow_step_that_comes_regularly_is_part_of_the_pace():
    for eta, truth in etas_and_truths(3000, lambda step: 6 if step % 100 == 0 else 0.5)[400:2500]:
        assert eta == approx(truth, rel=0.05)


def test_one_step_after_a_resume_the_rates_and_the_eta_are_this_runs():
    fake = FakeRun(total_steps=200)
    fake.emit.resumed(100, "optimizer")
    fake.step(1.0, tokens=10)
    figures = fake.figures()
    assert (figures.steps, figures.step_number, figures.recent.tokens, figures.remaining_time) == (1, 101, 10, 99)


def test_a_restored_schedule_numbers_the_first_step_even_if_it_moves_late():
    fake, schedule = FakeRun(), facts.LoopCounter("lr_schedule", 200)
    fake.emit.counter_begin(schedule, 100)
    fake.step(1.0, tokens=10)
    assert fake.figures().steps == 0
    fake.emit.counter_move(schedule, 101)
    figures = fake.figures()
    assert (figures.step_number, figures.planned_steps, figures.remaining_time) == (101, 200, 99)


def test_the_eta_goes_down_during_an_evaluation_but_not_during_a_hang():
    fake = FakeRun(total_steps=30)
    for step in range(1, 21):
        fake.step(1.0)
        if step == 10:
            fake.evaluate(50.0)
    fake.spend(30)
    assert fake.figures().remaining_time == 10 + 100 - 30
    fake.spend(1000)
    assert fake.figures().remaining_time == 9 + 50


def test_with_no_total_there_is_the_time_left_in_the_epoch():
    fake = FakeRun()
    data = facts.Pass(1, fake.now, length=100)
    for _ in range(10):
        fake.fetch(data)
        fake.forward()
        fake.backward()
        fake.fetch(data)
        fake.step(3.0)
    figures = fake.figures()
    assert (figures.remaining_time, figures.epoch_remaining_time) == (None, 40 * 3)


@pytest.mark.parametrize(("devices", "count"), [(None, 1), (facts.Devices("NVIDIA L4", True, 4), 4)])
def test_cost_is_projected_after_a_few_steps(devices, count):
    fake = FakeRun(total_steps=1000, price_per_hour=2.5)
    fake.spend(360)
    for _ in range(4):
        fake.step(36.0, devices=devices)
    figures = fake.figures()
    assert figures.cost(figures.device_time) == approx(0.14 * count * 2.5)
    assert figures.cost(figures.projected_device_time) == approx(10.1 * count * 2.5)


def test_with_no_price_there_is_device_time_and_no_cost():
    fake = FakeRun(total_steps=2)
    for _ in range(2):
        fake.step(1800.0)
    figures = fake.finish()
    assert (figures.device_time, figures.projected_device_time, figures.cost(3600)) == (3600, 3600, None)
