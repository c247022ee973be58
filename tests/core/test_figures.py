import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from support.fake_run import FakeRun

from otel_train._internal.core import facts
from otel_train._internal.core.intervals import Checkpoint, Epoch, Evaluation, Step
from otel_train._internal.core.pending import Pending


def test_accumulated_micro_batches_are_one_step_with_all_their_flops():
    fake = FakeRun(peak_flops=1e10)
    for _ in range(6):
        for _ in range(4):
            fake.forward(0.125, flops=1e9)
            fake.backward(0.125, loss=0.25)
        fake.update()
    figures = fake.finish()
    assert (figures.steps, figures.loss, figures.flops) == (6, 1.0, 24e9)
    assert figures.mfu(figures.recent) == 0.4


def test_an_evaluation_is_left_out_of_the_throughput():
    fake = FakeRun()
    for step in range(10):
        fake.step(1.0, tokens=10)
        if step == 7:
            fake.evaluate(20.0)
    figures = fake.finish()
    assert (figures.tokens, figures.recent.tokens, figures.phases["evaluation"]) == (100, 10, 20)


def test_warm_up_is_left_out_of_the_throughput():
    fake = FakeRun()
    fake.step(60.0)
    assert fake.figures().recent.steps is None
    for seconds in [4.0, 2.0] + [0.5] * 10:
        fake.step(seconds)
    assert fake.figures().recent.steps == 2


def test_recent_throughput_follows_a_change_of_pace():
    fake = FakeRun()
    for seconds in [1.0] * 105 + [2.0] * 20:
        fake.step(seconds)
    figures = fake.figures()
    assert (figures.recent.steps, figures.overall.steps) == (0.5, 120 / 140)


def test_a_total_that_the_run_outlives_is_withdrawn():
    fake = FakeRun(total_steps=3)
    for _ in range(4):
        fake.step()
    figures = fake.figures()
    assert (figures.planned_steps, figures.remaining_time) == (None, None)


@pytest.mark.parametrize(
    ("device", "count", "compute_type", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 1, "fp32", 19.5e12),
        ("NVIDIA A100-SXM4-80GB", 1, "tf32", 156e12),
        ("NVIDIA A100-SXM4-80GB", 2, "bf16", 624e12),
        ("NVIDIA H100 NVL", 1, "bf16", 835.5e12),
        ("NVIDIA H100 PCIe", 1, "bf16", 756e12),
        ("NVIDIA L40S", 1, "bf16", 362e12),
        ("NVIDIA GB200", 1, "bf16", 2500e12),
        ("AMD Instinct MI300X", 1, "bf16", 1307.4e12),
        ("TPU v4", 4, "bf16", 1100e12),
        ("NVIDIA RTX A4000", 1, "bf16", None),
        ("NVIDIA A1000", 1, "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 1, "bf16", None),
        ("Tesla T4", 1, "bf16", None),
    ],
)
def test_the_peak_is_that_of_the_very_device_and_type(device, count, compute_type, peak):
    fake = FakeRun()
    fake.step(devices=facts.Devices(device, True, count), compute_type=compute_type)
    assert fake.figures().peak == peak


def test_one_step_of_unknown_flops_withdraws_the_total_but_not_the_rate():
    fake = FakeRun()
    for flops in [8.0] * 10 + [None] + [8.0]:
        fake.step(2.0, flops=flops)
    figures = fake.finish()
    assert (figures.flops, figures.recent.flops) == (None, 4.0)


def test_each_phase_gets_its_own_time():
    fake = FakeRun()
    fake.spend(5)
    fake.save(2, operation="load")
    data = fake.new_pass()
    for _ in range(2):
        fake.fetch(data, 0.5)
        fake.spend(0.25)
        fake.forward(1)
        fake.spend(0.5)  # computing the loss
        fake.backward(3)
        fake.update(0.125)
    fake.end_pass(data)
    validation = fake.new_pass(loader=2)
    for _ in range(3):
        fake.fetch(validation, 1)
        fake.forward(2, training=False)
    fake.end_pass(validation)
    fake.save(4, size=10)
    fake.spend(1)
    figures = fake.finish()
    assert figures.phases == {
        "startup": 5,
        "data": 1,
        "forward": 2,
        "backward": 6,
        "optimizer": 0.25,
        "evaluation": 9,
        "checkpoint": 6,
        "other": 2.5,
    }
    assert [step.duration for step in fake.records(Step)] == [5.375, 5.375]
    assert (figures.checkpoint_age, figures.checkpoint_size) == (1, 10)


def test_a_batch_of_another_loader_that_was_only_looked_at_is_not_trained_on():
    fake = FakeRun()
    fake.fetch(fake.new_pass(loader=2), samples=99)
    fake.spend(5)
    data = fake.new_pass()
    fake.fetch(data, samples=4)
    fake.step()
    figures = fake.finish()
    assert (figures.samples, figures.epochs, figures.phases["startup"]) == (4, 1, 5)


def test_on_an_accelerator_the_hosts_times_are_not_passed_off_as_phases():
    fake = FakeRun()
    fake.step(1.0, devices=facts.Devices("NVIDIA L4", accelerated=True))
    assert fake.finish().phases == {"other": 1.0}


def test_a_failed_save_is_not_the_last_good_checkpoint():
    fake = FakeRun()
    fake.step()
    fake.save(1, size=10)
    fake.save(3, size=99, error="OSError")
    figures = fake.figures()
    assert (figures.checkpoint_age, figures.checkpoint_size) == (3, 10)


def test_losses_that_arrive_late_are_all_seen_in_order():
    fake = FakeRun()
    losses = [Pending() for _ in range(3)]
    for loss in losses:
        fake.step(loss=loss)
    figures = fake.figures()
    assert (figures.steps, figures.loss) == (3, None)
    for loss, value in zip(losses, [2.0, math.nan, 1.0], strict=True):
        loss.value, loss.ready = value, True
    figures = fake.figures()
    assert (figures.loss, figures.health.nonfinite_steps) == (1.0, 1)
    assert [step.nonfinite for step in fake.records(Step)] == [False, True, False]


def test_a_loss_that_never_arrives_is_absent():
    fake = FakeRun()
    fake.step(loss=Pending(), rows=4)
    figures = fake.finish()
    assert (figures.steps, figures.samples, figures.loss) == (1, 4, None)


def test_a_loss_logged_long_after_its_step_still_shows():
    fake = FakeRun()
    fake.step(loss=1.0)
    fake.figures()
    fake.emit.log("loss", 7.0, None)
    assert fake.figures().loss == 7.0


seconds = st.integers(1, 64).map(lambda eighths: eighths / 8)
actions = st.tuples(st.sampled_from(["step", "step", "validate", "evaluate", "save", "idle", "epoch", "tick"]), seconds)


@given(st.lists(actions, max_size=40))
def test_any_script_has_every_step_counted_and_every_second_booked_once(script):
    fake = FakeRun()
    data = fake.new_pass()
    spent = dict.fromkeys(["step", "validate", "evaluate", "save", "idle", "epoch", "tick"], 0.0)
    booked = {}
    for action, time in script:
        spent[action] += time
        if action == "step":
            fake.fetch(data, time)
            fake.step(time)
        elif action == "validate":
            validation = fake.new_pass(loader=2)
            fake.fetch(validation, time / 2)
            fake.forward(time / 2, training=False)
            fake.end_pass(validation)
        elif action == "epoch":
            fake.end_pass(data)
            data = fake.new_pass()
        elif action == "tick":
            earlier, booked = booked, fake.figures().phases
            assert all(booked[phase] >= earlier[phase] for phase in earlier)
        else:
            {"evaluate": fake.evaluate, "save": fake.save, "idle": fake.spend}[action](time)
    figures = fake.finish()
    names = [action for action, _ in script]
    assert figures.steps == names.count("step") == sum(epoch.steps for epoch in fake.records(Epoch))
    assert len(fake.records(Evaluation)) == names.count("validate") + names.count("evaluate")
    assert len(fake.records(Checkpoint)) == names.count("save")
    assert sum(figures.phases.values()) == approx(figures.elapsed)
    assert figures.phases.get("data", 0) == approx(spent["step"])
    assert figures.phases.get("evaluation", 0) == approx(spent["validate"] + spent["evaluate"])
    assert figures.phases.get("checkpoint", 0) == approx(spent["save"])


@pytest.mark.parametrize("steps", [30, 33, 200, 205])
def test_rates_and_the_eta_take_in_whole_rollouts(steps):
    fake = FakeRun(total_steps=1000)
    for number in range(steps):
        if number % 10 == 0:
            fake.emit.rollout_begin(fake.now)
            fake.emit.rollout_end(fake.spend(4)[1], 50)
        fake.step(0.1)
    figures = fake.figures()
    assert [figures.overall.steps, figures.recent.steps] == pytest.approx([2, 2])
    assert figures.recent.generated_tokens == pytest.approx(10)
    assert figures.remaining_time == pytest.approx((1000 - steps) / 2)
    assert figures.phases["rollout"] == pytest.approx(4 * -(-steps // 10))
    assert not any(step.slow for step in fake.records(Step))


def test_rates_follow_the_steps_once_the_rollouts_have_stopped():
    fake = FakeRun()
    for number in range(500):
        if number in (0, 10, 20):
            fake.emit.rollout_begin(fake.now)
            fake.emit.rollout_end(fake.spend(4)[1], None)
        fake.step(0.1)
    assert fake.figures().recent.steps == pytest.approx(10)


def test_an_mfu_over_one_is_withdrawn():
    fake = FakeRun(flops_per_step=2e12, peak_flops=1e12)
    for _ in range(4):
        fake.step(1)
    figures = fake.figures()
    assert (figures.mfu(figures.recent), figures.recent.flops) == (None, pytest.approx(2e12))
    assert "over 100%" in figures.withdrawn["mfu"]
