"""A sink that hangs or fails costs only its own output."""

import threading

import otel_train
from otel_train._internal.runtime import runs
from otel_train._internal.util import diagnostics


def train(steps):
    for _ in otel_train.step_iterator(range(steps)):
        pass


def test_the_core_is_free_while_a_sink_hangs(finish, live):
    entered, released = threading.Event(), threading.Event()

    class Hanging:
        name = "a hanging sink"

        def write(self, update):
            entered.set()
            released.wait(60)

    train(2)
    runs.current.reporting.sinks.append(Hanging())
    try:
        assert entered.wait(60)
        with runs.shared.facts.guard.held(5) as free:
            assert free
        train(3)
        assert live().steps == 5
    finally:
        released.set()
    assert len(finish().spans("training.step")) == 5


def test_a_sink_that_raises_is_dropped_with_one_warning(finish, monkeypatch, capsys):
    updates = []

    class Broken:
        name = "a broken sink"

        def write(self, update):
            updates.append(update)
            raise OSError("no room")

    train(2)
    monkeypatch.setattr(diagnostics, "strict", False)
    monkeypatch.setenv("OTEL_TRAIN_STRICT", "0")
    runs.current.reporting.sinks.insert(1, Broken())
    train(3)
    telemetry = finish()
    assert (len(telemetry.spans("training.step")), telemetry.state, len(updates)) == (5, "completed", 1)
    assert capsys.readouterr().err.count("a broken sink is switched off after an internal error") == 1
