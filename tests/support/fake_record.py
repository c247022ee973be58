"""Writes real records of runs on a fake clock."""

import contextlib
import dataclasses
import functools
import io
import json

import pytest
from support.fake_run import FakeRun

from otel_train._internal.cli.main import main
from otel_train._internal.host.endings import Ending
from otel_train._internal.host.job.attempts import Job
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.otel.spans import WallClock
from otel_train._internal.sinks.record.file import folder_name
from otel_train._internal.sinks.record.recorder import Recorder
from otel_train._internal.sinks.sink import GoodCheckpoints, RunEnd, Update

LONG_AGO = 1_700_000_000
ON_REQUEST = """
    import sys, otel_train
    for line in sys.stdin:
        for _ in otel_train.step_iterator(range(int(line)), samples=2):
            pass
        print(flush=True)
"""


class FakeRank(FakeRun):
    """Its run begins `at` seconds after LONG_AGO, on a machine that is not this one."""

    def __init__(self, records, id="a", name="toy", rank=0, ranks=1, at=0, start_step=None, launched=(), **settings):
        super().__init__(**settings)
        self.run.steps.start_step = start_step
        self.run.speed.steps.is_on, self.run.speed.sees_compilation = ranks > 1, True
        self.path = records / folder_name(id) / f"rank-{rank}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            self.path = self.path.with_suffix(".2.jsonl")
        job, restarts = launched or (None, None)
        identity = Identity(id, name, rank, ranks, 0, 0, f"node{rank // 8}", restarts, Job(job))
        self.gauges, self.data = Gauges(identity, self._reader.read(self.now)), self.new_pass()
        self.recorder = Recorder(self, self.gauges, self.run.start, WallClock(LONG_AGO + at - self.now))

    def in_job(self, **job):
        self.gauges.identity = dataclasses.replace(self.gauges.identity, job=Job(**job))
        return self

    def train(self, steps, seconds=1.0, loss=1.0, data=0.0, waiting=0.0, other=0.0, **forward):
        for _ in range(steps):
            self.spend(other)
            self.fetch(self.data, data)
            self.forward(seconds / 4, **forward)
            self.backward(seconds / 2 + waiting, loss)
            self.update(seconds / 4)
            self.tick()
        return self

    def log(self, values, reduction=None):
        for name, value in values.items():
            self.emit.scalar(name, value, reduction)
        return self

    def checkpoint(self, path="model.pt", seconds=0.0, **more):
        self.save(seconds, path=path, **more)
        return self

    def load(self, path="model.pt", seconds=0.0):
        return self.checkpoint(path, seconds, operation="load")

    def tick(self):
        self._hand_over(self.figures())
        return self

    def end(self, state="completed", error=None, **ending):
        self.run.finish(self.now, state, error)
        self._hand_over(self._reader.read(self.now), RunEnd(Ending(**ending), False))
        return self

    def _hand_over(self, figures, end=None):
        intervals, anomalies = self.run.tally.finished, self.run.anomalies
        windows, replicas = self.run.phase_times.windows.finished, self.run.replicas
        curves = self.run.tally.curves.take(at_end=end is not None)
        layers, speed = self.run.learning.layers.unsent, self.run.speed.take_news()
        for sink in self.gauges, GoodCheckpoints(), self.recorder:
            sink.write(
                Update(
                    self.now,
                    (),
                    intervals,
                    figures,
                    anomalies.unrecorded,
                    anomalies.unsent,
                    False,
                    end,
                    windows,
                    replicas,
                    curves,
                    layers=layers,
                    speed=speed,
                )
            )
        for taken in intervals, anomalies.unrecorded, anomalies.unsent, windows, replicas, layers:
            taken.clear()

    def close(self):
        pass

    def cut(self):
        self.path.with_suffix(".cut").touch()

    def append(self, lines):
        if not self.path.exists():
            header, _, rest = lines.partition(b"\n")
            lines = json.dumps(json.loads(header) | {"process": None}).encode() + b"\n" + rest
        with self.path.open("ab") as file:
            file.write(lines)


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """The default folder, for the command and for any script."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".otel-train"


@pytest.fixture
def rank(records):
    return functools.partial(FakeRank, records)


def command(*arguments, code=0):
    """Its stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            returned = main([str(each) for each in arguments])
        except SystemExit as error:
            returned = error.code
    assert returned in (code if isinstance(code, tuple) else [code]), errors.getvalue()
    return out.getvalue(), errors.getvalue()


def report_of(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    found = json.loads(command("report", "--json", *arguments)[0], parse_constant=refuse)
    if not (arguments or found["missing"] or found["state"] == "running"):  # a list skips lines, and their damage
        assert json.loads(command("list", found["path"], "--json")[0])[-1]["verdict"] == found["verdict"]["kind"]
    return found


def step_shown():
    out, _ = command("report", "--json", code=(0, 2))
    return out and json.loads(out)["step"]
