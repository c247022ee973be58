"""Steps that are taken in blocks count exactly as they do one fact at a time."""

import dataclasses
import math
import random

import pytest

from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.figures.snapshot import FigureReader
from otel_train._internal.core.intervals import Checkpoint, Step
from otel_train._internal.core.run import Run
from otel_train._internal.schema.settings import Settings

pytestmark = pytest.mark.any_release


def loop(seed, steps=1400, rarely=0.004):
    """The facts of a loop whose habits, and whose rare events, follow from the seed."""
    chance, queued, now = random.Random(seed), [], 0.0
    emit = Emitter(queued.append)
    fed, clips, scheduled, waits, has_tokens = (chance.random() < odds for odds in (0.8, 0.5, 0.5, 0.3, 0.5))
    call = facts.Call(1, True, True, rows=4, flops=1e6)
    optimizers, schedule = [facts.Optimizer("fake"), facts.Optimizer("fake")], facts.LoopCounter("lr_schedule", steps)
    in_epoch, data, rate = chance.choice([37, 300, steps]), None, 0.1

    def spend(seconds=0.001):
        nonlocal now
        now += (seconds := seconds * chance.uniform(0.9, 1.1))
        return now - seconds, now

    def rare():
        return chance.random() < rarely

    emit.counter_begin(schedule, 0)
    for step in range(steps):
        if fed and not step % in_epoch:
            if data:
                emit.pass_end(*spend(), data, True)
            data = facts.Pass(1, now, in_epoch)
        for _ in range(1 + rare()):
            spend(0.5 if rare() else 0.0001)
            if fed:
                emit.fetch(*spend(), data, 3 if rare() else 4)
            if rare():
                emit.forward(*spend(), facts.Call(1, False, False, rows=4, flops=3e5), None, False)
            used = facts.Call(1, True, True, rows=4, flops=2e6) if rare() else call
            emit.forward(*spend(), used, chance.randint(20, 30) if has_tokens else None, False)
            loss = (
                math.nan if rare() and seed % 2 else (50 if rare() else 1) * chance.uniform(1, 1.2) / (1 + step / 500)
            )
            start, end = spend(0.002)
            if waits:
                emit.peer_wait(end - 0.0005, end, "backward")
            emit.backward(start, end, loss, None, False)
        if clips:
            emit.gradient_norm(chance.uniform(1, 2), False)
        rate *= 5 if rare() else 0.999 if scheduled else 1
        for optimizer in optimizers[: 1 + rare()]:
            emit.update(*spend(), optimizer, 1, [0.0 if rare() else rate])
        if scheduled:
            emit.counter_move(schedule, step + 1)
        if rare():
            emit.log("loss", 0.5, None)
        if rare():
            emit.checkpoint(Checkpoint(*spend(0.01)))
    return queued, now


def outcome(seed, sizes, **settings):
    """`sizes` are those that a batch of facts may have."""
    (queued, end), run, chance = (
        loop(seed, **settings.pop("loop", {})),
        Run(0.0, Settings(**settings)),
        random.Random(0),
    )
    while queued:
        size = chance.choice(sizes)
        run.take(queued[:size])
        del queued[:size]
    run.finish(end, "completed")
    figures, steps = FigureReader(run, lambda *_: None).read(end), [s for s in run.tally.finished if type(s) is Step]
    return len(run.tally.steady), {
        "totals": (figures.steps, figures.samples, figures.tokens, figures.flops, figures.epochs, figures.evaluations),
        "others": (figures.overall, figures.phases, figures.peer_wait, figures.planned_steps, figures.sources),
        "health": (figures.health.rise, figures.health.inert_steps, run.tally.typical_duration),
        "anomalies": [(type(each).__name__, each.step_number) for each in run.anomalies.unrecorded],
        "slow": [each.number for each in steps if each.slow],
        "durations": sorted([*run.tally.steady, *(each.duration for each in steps)]),
        "scopes": [
            dataclasses.astuple(each)[:2] + dataclasses.astuple(each)[5:]
            for each in run.tally.finished
            if type(each) is not Step
        ],
        "windows": [dataclasses.astuple(each) for each in run.phase_times.windows.finished],
        "curves": run.tally.curves.take(at_end=True),
        "extremes": figures.extremes,
    }


def near(value):
    return pytest.approx(value, rel=1e-9, abs=1e-12, nan_ok=True) if isinstance(value, float) else value


def flat(value):
    if isinstance(value, dict):
        value = sorted(value.items())
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("seed", range(24))
def test_blocks_change_no_figure_anomaly_window_or_curve(seed):
    (in_blocks, found), (singly, expected) = outcome(seed, [30, 70, 1000]), outcome(seed, [1])
    assert (in_blocks > 200, singly) == (True, 0)
    for name, value in expected.items():
        assert flat(found[name]) == [near(each) for each in flat(value)], name


def test_nearly_all_the_steps_of_a_plain_loop_are_taken_in_blocks():
    in_blocks, found = outcome(0, [1000], loop={"steps": 3000, "rarely": 0})
    assert found["totals"][:2] == (3000, 12_000)
    assert in_blocks > 0.8 * 2900


@pytest.mark.parametrize("setting", [{"step_spans": "all"}, {"samples_per_step": 7}, {"flops_per_step": 1e3}])
def test_no_step_is_in_a_block_where_each_needs_a_span_or_has_a_declared_amount(setting):
    assert outcome(0, [1000], **setting)[0] == 0
