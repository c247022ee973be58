"""The contract between hooks and the core."""

import inspect

import pytest
from support.fake_run import FakeRun

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.schema import phases

METHODS = [method for name, method in inspect.getmembers(Emitter, inspect.isfunction) if not name.startswith("_")]


def test_every_method_has_a_handler_in_the_core():
    assert set(FakeRun().run._handlers) == set(METHODS)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
def test_a_method_queues_itself_and_its_arguments_in_order(method):
    queued, names = [], list(inspect.signature(method).parameters)[1:]
    method(Emitter(queued.append), *names)
    assert queued == [(method, *names)]


@pytest.mark.parametrize("name", phases.IN_STEP)
def test_time_in_a_named_phase_counts_in_that_phase_and_in_the_step(name):
    fake = FakeRun()
    for _ in range(4):
        fake.emit.phase(*fake.spend(3.0), name)
        fake.spend(1.0)
        fake.update()
    figures = fake.finish()
    assert figures.phases == pytest.approx({name: 12.0, "other": 4.0})
    assert figures.overall.steps == pytest.approx(1 / 4)
