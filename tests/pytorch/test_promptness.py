"""A plain loop's facts wait for the next report. An anomaly must not, and an export must not be behind."""

import math
import time

import pytest
import torch
from support.training import learn
from torch import nn

from otel_train._internal.runtime import runs


@pytest.fixture
def loop():
    """A plain loop, past its first steps, whose next report is an hour away. Only the test makes it tick."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(*losses):
        for loss in losses:
            learn(optimizer, model(torch.ones(2, 2)).sum() * 0 + loss)
        runs.tick()

    with runs.shared.facts.guard.lock:
        train(*[1.0] * 140)
        runs.current.reporting.due = time.perf_counter() + 3600
        train(*[1.0] * 10)
        train(*[1.0] * 10)
        assert runs.current.core.steps.count < 140
        yield train


def reported():
    return [type(each).__name__ for each in runs.current.reporting.gauges.figures.health.first_anomalies]


@pytest.mark.parametrize(("loss", "anomaly"), [(math.nan, "NonFinite"), (math.inf, "NonFinite"), (9.0, "Spike")])
def test_a_bad_loss_is_reported_at_the_next_tick(loop, loss, anomaly):
    loop(1.0, loss, 1.0, 1.0)
    assert reported() == [anomaly]


def test_a_spike_is_judged_by_the_losses_that_are_still_waiting(loop):
    loop(*[0.01] * 120)
    assert (reported(), runs.current.core.steps.count < 140) == ([], True)
    loop(0.5, 0.01, 0.01)
    assert reported() == ["Spike"]


def test_a_tick_that_finds_no_new_step_takes_all_the_facts(loop):
    loop()
    assert runs.current.core.steps.done() == 160


def test_an_export_has_the_steps_that_were_waiting(loop):
    points = {metric.name: value for metric, value, _ in runs.current.reporting.gauges.points()}
    assert points["training.steps"] in (159, 160)  # the last is closed once no further update can belong to it
