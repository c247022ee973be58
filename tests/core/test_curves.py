import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_train._internal.core.figures.curves import Curves
from otel_train._internal.schema import curve_names


@settings(max_examples=20)
@given(st.integers(1, 30_000), st.integers(0, 2**32), st.sampled_from(["loss", "reward"]))
def test_every_point_that_stands_out_from_its_neighbours_survives(count, seed, name):
    chance, curves = random.Random(seed), Curves()
    values = [chance.random() for _ in range(count)]
    odd = dict(zip(range(count - 1, 0, -count // 7), [9.0, -9.0, math.inf, 5.0, -5.0, 3.0, 4.0], strict=False))
    points = [(step, step / 10, odd.get(step, value)) for step, value in enumerate(values)]
    for point in points:
        curves.add(name, point)
    kept = curves.take(at_end=True)[name]
    assert kept == sorted(kept)
    assert {points[step] for step in odd} | set(points[:1000]) <= set(kept) <= set(points)
    assert len(kept) <= 1500 + 1200 * math.log(max(1, count / 1500))
    finite = [value for _, _, value in points if math.isfinite(value)]
    last, lowest, highest, logged = curves.extremes()[name]
    assert (last, lowest[2], highest[2], logged) == (points[-1], min(finite), max(finite), count)


def test_a_rare_value_stays_whole_beside_twenty_that_come_with_every_step():
    curves, chance = Curves(), random.Random(0).random
    for step in range(10_000):
        for name in [*map(str, range(20)), *["val_loss"] * (step % 40 == 0)]:
            curves.add(name, (step, step, chance()))
    assert len(curves.take(at_end=True)["val_loss"]) == 250


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss val/loss eval_loss losses/value_loss test_rmse val_wer Perplexity reward_loss"),
        ("max", "val_acc val/acc@1 eval_accuracy top1 acc5 eval_rougeL charts/episodic_return mAP"),
        (None, "learning_rate gradient_norm epoch loss_scale eval_runtime reward_std top1_error score"),
    ],
)
def test_a_name_says_which_way_is_better_or_nothing(mode, names):
    assert {name: curve_names.better(name) for name in names.split()} == dict.fromkeys(names.split(), mode)
