"""A detector that raises costs only its own findings, and nothing is said to be sound on its word."""

import math

import pytest
from support.fake_record import report_of

import otel_train
from otel_train._internal.core.health.course import Course
from otel_train._internal.core.health.spikes import SpikeDetector
from otel_train._internal.core.plan.counters import Plans
from otel_train._internal.core.stalls.watchdog import Watchdog
from otel_train._internal.runtime import runs
from otel_train._internal.runtime.live_run import State

FAULTS = {
    "spike_check": (SpikeDetector, "begins_with"),
    "divergence_check": (Course, "add"),
    "stall_check": (Watchdog, "note_progress"),
    "forecast": (Plans, "read"),
}


@pytest.fixture
def train(finish, monkeypatch, tmp_path):
    def with_a_fault(detector, losses):
        monkeypatch.setenv("OTEL_TRAIN_STRICT", "0")
        monkeypatch.setenv("OTEL_TRAIN_DIR", str(tmp_path))
        otel_train.init()
        monkeypatch.setattr(*FAULTS[detector], lambda *_: 1 / 0)
        for loss in otel_train.step_iterator(losses):
            otel_train.log(loss=loss)
        return finish(), report_of("--dir", tmp_path)

    return with_a_fault


@pytest.mark.parametrize("detector", FAULTS)
def test_the_other_detectors_and_the_figures_go_on(train, capsys, detector):
    telemetry, report = train(detector, [1.0] * 20 + [math.nan] * 2)
    assert (telemetry.state, telemetry.value("training.steps")) == ("completed", 22)
    assert (telemetry.value("training.nonfinite_steps"), report["verdict"]["kind"]) == (2, "diverged")
    assert report["withdrawn"] == {detector: "it was switched off after an internal error (ZeroDivisionError)"}
    assert telemetry.info[f"training.withdrawn.{detector}"] == report["withdrawn"][detector]
    assert capsys.readouterr().err.count("training goes on") == 1


@pytest.mark.parametrize(
    ("detector", "verdict", "unchecked", "absent"),
    [
        ("spike_check", "unknown", [], ["training.loss_spikes"]),
        ("divergence_check", "unknown", ["diverged"], []),
        ("stall_check", "unknown", ["stalled"], ["training.stalls"]),
        ("forecast", "healthy", [], []),
    ],
)
def test_what_the_detector_would_have_found_is_unknown(train, detector, verdict, unchecked, absent):
    telemetry, report = train(detector, [1.0] * 30)
    assert report["verdict"]["kind"] == verdict
    assert [kind for kind in ("diverged", "stalled") if report["checks"][kind]["status"] != "passed"] == unchecked
    assert [name for name in ("training.loss_spikes", "training.stalls") if telemetry.value(name) is None] == absent


def test_a_run_goes_through_its_states_in_order(finish):
    states = [runs.current.state]
    otel_train.init()
    states.append((run := runs.current).state)
    with otel_train.step():
        states.append(run.state)
    finish()
    assert [*states, run.state] == [State.IDLE, State.EXPECTED, State.ACTIVE, State.ENDED]
    with pytest.raises(RuntimeError, match="from ENDED to ACTIVE"):
        run.move_to(State.ACTIVE)
