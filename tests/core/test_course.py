"""The rule for divergence, on many seeded curves of each shape. A shape gives levels, and noise is laid over them."""

import math
import random

import pytest

from otel_train._internal.core.health.course import Course

pytestmark = pytest.mark.any_release

SEEDS = range(40)


def decay(chance, steps):
    """From 2 to 20 times its floor down to it, on any scale."""
    floor, height, pace = 10 ** chance.uniform(-6, 3), chance.uniform(1, 19), steps / chance.uniform(8, 30)
    return [floor * (1 + height * math.exp(-step / pace)) for step in range(steps)]


def noisy(chance, levels, most=0.3):
    noise = chance.uniform(0, most)
    return [level * chance.lognormvariate(0, noise) for level in levels]


def plain(chance):
    return noisy(chance, decay(chance, chance.randint(3, 3000)), most=1.5)


def flat(chance):
    return noisy(chance, [2.5] * chance.randint(3, 5000), most=1.5)


def slowly_wandering(chance):
    drift, levels = 0.0, []
    for level in decay(chance, 3000):
        drift = 0.98 * drift + chance.gauss(0, 0.02)
        levels.append(level * math.exp(drift))
    return noisy(chance, levels)


def two_tasks(chance):
    share = chance.uniform(0.05, 0.6)
    return noisy(chance, [level * (10 if chance.random() < share else 1) for level in decay(chance, 2000)])


def converged_with_bursts(chance):
    """Adam, near a minimum."""
    levels = [max(2 * 0.95**step, 1e-8) for step in range(chance.randint(600, 2000))]
    for at in chance.sample(range(400, len(levels)), 4):
        levels[at : at + 60] = [1e-3 * 0.9**step for step in range(len(levels[at : at + 60]))]
    return noisy(chance, levels, most=1.0)


def mostly_zero(chance):
    """A hinge loss."""
    return [chance.expovariate(1) * (chance.random() < 0.3 + 0.7 * 0.99**step) for step in range(2000)]


def spikes_that_pass(chance):
    levels = decay(chance, 2000)
    for at in chance.sample(range(100, 1700), 3):
        height = chance.uniform(2, 30)
        levels[at:] = [level * (1 + height * 0.95**step) for step, level in enumerate(levels[at:])]
    return noisy(chance, levels)


def warm_restarts(chance):
    """It ends anywhere. A pair is a loss with its learning rate."""
    period, factor, height, points = chance.randint(100, 400), chance.choice([1, 2]), chance.uniform(0.1, 0.9), []
    for cycle in range(4):
        rates = [
            (1 + math.cos(math.pi * step / (period * factor**cycle))) / 2 for step in range(period * factor**cycle)
        ]
        points += [(0.1 + 2.2 * (height if cycle else 1) * rate, rate) for rate in rates]
    levels, rates = zip(*points[: chance.randint(period, len(points))], strict=True)
    return list(zip(noisy(chance, levels), rates, strict=True))


def saw_teeth_with_no_rate_seen(chance):
    period, height = chance.randint(80, 300), chance.uniform(2, 8)
    steps = range(chance.randint(2 * period, 6 * period))
    return noisy(chance, [1 + height * math.exp(-5 * (step % period) / period) for step in steps], most=0.15)


def signed(chance):
    """A flow's log-likelihood, or a critic's estimate."""
    end = chance.uniform(-500, 500)
    return [end * step / 2000 + chance.gauss(0, 1) - (step == 3) * 9 for step in range(2000)]


def penalty_that_grows_from_zero(chance):
    first, power = chance.choice([0.0, 1e-9, 3e-7]), chance.uniform(0.5, 2)
    return [first, *noisy(chance, [0.05 * (step / 500) ** power for step in range(1, chance.randint(20, 2000))])]


SOUND = [
    *(plain, flat, slowly_wandering, two_tasks, converged_with_bursts, mostly_zero, spikes_that_pass),
    *(warm_restarts, saw_teeth_with_no_rate_seen, signed, penalty_that_grows_from_zero),
]


# Each gives the losses after a sound beginning that ends at 1, and how many of them may come before the onset.
def jump(chance):
    return [chance.uniform(4, 50)] * chance.randint(400, 1500), 3


def climb(chance):
    steps, height = chance.randint(300, 3000), chance.uniform(10, 100)
    return [height ** (step / steps) for step in range(steps)], steps * math.log(2.6, height) + 10


def explosion(chance):
    pace = chance.uniform(1.05, 3)
    return [pace**step for step in range(int(math.log(1e9, pace)))], math.log(4, pace) + 8


def explosion_that_ebbs(chance):
    return [1e3 + 1e6 * 0.97**step for step in range(chance.randint(10, 500))], 0


def overflow(chance):
    pace = chance.uniform(1.02, 100)
    return [*(pace**step for step in range(int(math.log(3e38, pace)))), math.inf], math.log(4, pace) + 8


def followed(points):
    course, before = Course(), math.inf
    for step, point in enumerate(points, 1):
        loss, rate = point if isinstance(point, tuple) else (point, 1)
        if math.isinf(loss):
            return course.rise(ends_in_nan=True)
        if rate > 2 * before:
            course.restarted()
        course.add(step, loss)
        before = rate
    return course.rise()


@pytest.mark.parametrize("shape", SOUND)
def test_a_sound_curve_has_not_diverged(shape):
    rises = {seed: followed(shape(random.Random(seed))) for seed in SEEDS}
    assert {seed: rise for seed, rise in rises.items() if rise and rise.kind == "diverged"} == {}


@pytest.mark.parametrize("shape", [jump, climb, explosion, explosion_that_ebbs, overflow])
def test_a_broken_curve_has_diverged_where_it_left_its_course(shape):
    wrong = {}
    for seed in SEEDS:
        chance = random.Random(seed)
        before, (after, latest) = decay(chance, chance.randint(100, 2000)), shape(chance)
        rise = followed(noisy(chance, before + [level * before[-1] for level in after], most=0.25))
        if rise is None or rise.kind != "diverged" or not -10 <= rise.step - 1 - len(before) <= latest:
            wrong[seed] = rise, len(before), latest
    assert wrong == {}


@pytest.mark.parametrize("shape", [plain, flat, converged_with_bursts, signed, penalty_that_grows_from_zero])
def test_a_nan_out_of_the_blue_has_no_long_rise_before_it(shape):
    for seed in SEEDS:
        losses = shape(random.Random(seed))
        rise = followed([*losses, math.inf])
        assert rise is None or rise.step > len(losses) - 60, seed


@pytest.mark.parametrize("sign", [1, -1])
def test_a_signed_loss_diverges_only_by_exploding(sign):
    losses = [(-1) ** step * 0.5 for step in range(300)] + [sign * 3.0**step for step in range(1, 30)]
    assert followed(losses[:308]) is None
    assert followed(losses)[::2] == followed([*losses, math.inf])[::2] == (301, "diverged")


def test_a_rate_that_is_too_high_from_the_start():
    assert followed([2.3] + [60, 40, 80, 55] * 20) == (2, 2.3, "diverged")
    assert followed([2.3, 1e3, 1e9, 1e20, math.inf]) == (2, 2.3, "diverged")


def test_a_few_high_losses_at_the_end_are_too_few_to_judge():
    assert followed([3.0] * 200 + [12.0] * 2) is None
    assert followed([3.0] * 200 + [12.0] * 8) == (201, 3, "sudden")


@pytest.mark.parametrize("is_a_sum", [True, False])
def test_a_loss_may_grow_with_the_work_in_a_step_but_no_faster(is_a_sum):
    course = Course()
    for step in range(1, 1001):
        work = min(8, 1 + step // 50)
        course.add(step, (2 - step / 1000) * (work if is_a_sum else 1), work)
    assert course.rise() is None
    for step in range(1001, 1101):
        course.add(step, 10 * (8 if is_a_sum else 1), 8)
    assert course.rise()[::2] == (1001, "diverged")
