import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_run import FakeRun

from otel_train._internal.core.health.anomalies import BURST, NonFinite, Spike
from otel_train._internal.core.health.spikes import SpikeDetector
from otel_train._internal.core.pending import Pending

NAN, INF = math.nan, math.inf


def trained(losses, **settings):
    fake = FakeRun(**settings)
    for loss in losses:
        fake.step(0.01, loss)
    return fake


@given(st.lists(st.tuples(st.sampled_from([1.0, 1.0, NAN, INF, -INF]), st.booleans()), min_size=1, max_size=30))
def test_each_bad_step_counts_once_whenever_the_background_thread_looks(steps):
    fake = FakeRun()
    for loss, looked_at in steps:
        fake.forward(0.01)
        fake.backward(0.01, loss)
        if looked_at:
            fake.figures()
        fake.update(0.01)
    bad = [number for number, (loss, _) in enumerate(steps, 1) if not math.isfinite(loss)]
    assert fake.finish().health.nonfinite_steps == len(bad)
    assert [each.step_number for each in fake.anomalies(NonFinite)] == [n for n in bad if n - 1 not in bad][:BURST]


def test_a_run_that_stays_nan_has_one_event_and_no_loss():
    fake = trained([2.0] * 10 + [NAN] * 40)
    figures = fake.finish()
    assert (figures.loss, figures.health.nonfinite_steps) == (None, 40)
    assert [each.step_number for each in fake.anomalies(NonFinite)] == [11]


@pytest.mark.any_release
def test_a_loss_that_flaps_for_ten_minutes_has_an_event_a_minute():
    fake = trained([1.0, NAN] * 30_000)
    assert fake.finish().health.nonfinite_steps == 30_000
    assert len(fake.anomalies(NonFinite)) == pytest.approx(BURST + 10, abs=1)


def test_a_bad_loss_is_reported_though_its_step_never_ends():
    fake = trained([1.0, 1.0])
    fake.backward(0.01, NAN)
    fake.figures()
    assert [each.step_number for each in fake.anomalies(NonFinite)] == [3]


def test_a_loss_on_its_way_from_the_device_keeps_its_step_number():
    late = Pending()
    fake = trained([1.0, late, NAN, NAN])
    assert fake.figures().health.nonfinite_steps == 0
    late.value, late.ready = INF, True
    assert fake.figures().health.nonfinite_steps == 3
    assert [(each.step_number, each.value) for each in fake.anomalies(NonFinite)] == [(2, INF)]


@pytest.mark.parametrize(("backward", "logged"), [(NAN, [0.0]), (1.0, [NAN, 1.0]), (1.0, [1.0, NAN])])
def test_a_logged_loss_hides_no_bad_one(backward, logged):
    fake = trained([backward])
    for loss in logged:
        fake.emit.log("loss", loss, None)
    assert fake.finish().health.nonfinite_steps == 1


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("1 a 1 b 1 nan", ("b", 2)),
        ("1 a 1 b! 1 nan", ("a", 1)),
        ("1 a 1 a! 1 nan", None),
        ("1 a nan b 1 1 nan", ("a", 1)),
        ("1 a nan a 1 1 nan", None),
        ("1 nan 1 b 1 nan", ("b", 3)),
        ("1 a 1 b nan", ("b", 2)),
        ("1 a 1 b? nan", ("a", 1)),
        ("1 a 1 b? 1 nan", ("b", 2)),
        ("1 a 1 b* 1 nan", ("a", 1)),
    ],
)
def test_the_last_good_checkpoint_succeeded_after_a_finite_step_and_is_still_there(script, expected, tmp_path):
    """A save with ! fails. With ? its weights are not seen, and with * they hold a NaN."""
    fake = FakeRun()
    for word in script.split():
        if word in ("1", "nan"):
            fake.step(0.01, float(word))
        else:
            finite = {"?": None, "*": False}.get(word[-1], True)
            fake.save_file(tmp_path / word[0], 0.01, finite, error="OSError" if "!" in word else None)
    fake.finish()
    (found := fake.anomalies(NonFinite)[-1]).look_for_last_good()
    good = found.last_good
    assert (good and (good.path.removeprefix(f"{tmp_path}/"), good.step_number)) == expected


def test_only_watched_values_must_be_finite():
    fake = FakeRun(watch=("val/*", "gradient_norm"))
    for value in (1.0, NAN, NAN):
        fake.step()
        for name in ("val/f1", "accuracy"):
            fake.emit.log(name, value, None)
        fake.emit.gradient_norm(value, True)
    health = fake.finish().health
    assert (health.nonfinite_values, health.nonfinite_steps) == ({"val/f1": 2}, 0)
    assert [(each.name, each.step_number) for each in fake.anomalies(NonFinite)] == [("val/f1", 2)]


NOISY_CURVES = {
    "falling": lambda chance, step: 2 + 8 * math.exp(-step / 300) + chance.gauss(0, 0.1),
    "ten percent": lambda chance, step: chance.gauss(1, 0.1),
    "batches of four": lambda chance, step: chance.gammavariate(2, 1),
    "long tail": lambda chance, step: chance.lognormvariate(-step / 5000, 1),
    "around zero": lambda chance, step: chance.gauss(0, 1),
    "mostly zero": lambda chance, step: max(0.0, chance.gauss(-1.5, 1)),
    "two tasks": lambda chance, step: chance.gauss(3 if step % 8 == 0 else 1, 0.05),
    "flat": lambda chance, step: 1 + 1e-7 * (step % 500 == 499),
}


@pytest.mark.parametrize("curve", NOISY_CURVES)
def test_ordinary_noise_is_no_spike(curve):
    chance = random.Random(0)
    for steps in [200] * 50 + [30_000]:
        detector = SpikeDetector(100, 7.0)
        assert [step for step in range(steps) if detector.begins_with(NOISY_CURVES[curve](chance, step))] == []


def spiky():
    chance = random.Random(0)
    losses = [NOISY_CURVES["falling"](chance, step) for step in range(1000)]
    for step in (300, 301, 302, 340, 900):
        losses[step - 1] *= 2
    return losses


def test_each_spike_counts_once_and_does_not_hide_the_next():
    fake = trained(spiky())
    assert fake.finish().health.anomaly_counts[Spike] == 3
    assert [each.step_number for each in fake.anomalies(Spike)] == [300, 340, 900]
    assert fake.anomalies(Spike)[-1].usual == pytest.approx(2 + 8 * math.exp(-3), rel=0.05)


@pytest.mark.parametrize(("settings", "spikes"), [({"spike_tolerance": 100.0}, 0), ({"spike_window": 2000}, 0)])
def test_the_window_and_the_tolerance_are_settings(settings, spikes):
    assert trained(spiky()[:400], **settings).finish().health.anomaly_counts[Spike] == spikes
