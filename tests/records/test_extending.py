"""A new phase, anomaly or verdict is a row in a table, and the rest follows."""

import json
from pathlib import Path

import pytest
from support.fake_record import command, report_of

from otel_train._internal.diagnosis import verdicts
from otel_train._internal.diagnosis.findings import blame
from otel_train._internal.schema import phases

VERSION_1 = Path(__file__).with_name("version_1")
EVENT = {"type": "event", "time": 5, "name": "training.gradient_burst", "step": 5, "text": "the gradient norm is 1e6"}
# Adds the row in the middle of the table, before any other module has read the table.
WITH_A_NEW_PHASE = """
    import importlib.util, sys
    spec = importlib.util.spec_from_file_location("otel_train._internal.schema.phases", sys.argv[1])
    source = spec.loader.get_source(spec.name)
    row = '    Phase("forward"'
    assert row in source
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(source.replace(row, '    Phase("augment", "step", "A trial."),\\n' + row), vars(module))
    from otel_train._internal.cli.main import main
    main(["report", "--json", sys.argv[2]])
"""


@pytest.fixture
def report_with_a_new_phase(run_script):
    return lambda run: json.loads(run_script(WITH_A_NEW_PHASE, phases.__file__, str(run), instrumented=False).stdout)


@pytest.fixture
def with_a_new_event(rank):
    path = rank().train(10).end().path
    path.write_text(f"{path.read_text()}{json.dumps(EVENT)}\n")


def test_a_record_from_before_a_phase_was_added_reads_the_same(report_with_a_new_phase):
    assert report_with_a_new_phase(VERSION_1) == report_of(VERSION_1)


def test_a_new_phase_is_read_from_after_the_fixed_columns(report_with_a_new_phase, rank):
    path = rank().train(20, other=0.5).end().path
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines = [[*line[:19], 0, line[19]] if isinstance(line, list) else line for line in lines]  # moved out of `other`
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    expected = {"startup": 0.5, "augment": 9.5, "forward": 5, "backward": 10, "optimizer": 5}
    assert report_with_a_new_phase(path)["phase_seconds"] == pytest.approx(expected)


@pytest.mark.usefixtures("with_a_new_event")
def test_a_new_kind_of_anomaly_is_reported_and_replayed(receiver, monkeypatch):
    found = report_of()
    assert (found["anomaly_counts"], found["anomalies"][0]["text"]) == ({EVENT["name"]: 1}, EVENT["text"])
    assert found["verdict"]["evidence"][0] == "The run carried on after 1 gradient burst"
    for name, value in receiver.variables.items():
        monkeypatch.setenv(name, value)
    command("replay")
    assert len(receiver.telemetry.named("gradient_burst")) == 1


@pytest.mark.usefixtures("with_a_new_event")
def test_a_new_verdict_is_one_row(monkeypatch, tmp_path):
    def check(run):
        ((rank, event),) = run.events(EVENT["name"])
        return blame([rank], "Gradients burst", [event.text], "Clip them.", step=event.step)

    monkeypatch.setattr(verdicts, "VERDICTS", (*verdicts.VERDICTS, verdicts.Verdict("burst", "bad", check)))
    assert [report_of()["verdict"][key] for key in ("kind", "step", "host")] == ["burst", 5, "node0"]
    assert command("report", "--html", "page.html")[0].startswith("Gradients burst\n")
    assert '"card finding bad"' in (tmp_path / "page.html").read_text(encoding="utf-8")
