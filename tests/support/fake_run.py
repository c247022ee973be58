"""Drives the core with facts on a fake clock."""

from pathlib import Path

from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.figures.snapshot import FigureReader
from otel_train._internal.core.intervals import Checkpoint, Evaluation
from otel_train._internal.core.run import Run
from otel_train._internal.core.saves.files import stamp_of
from otel_train._internal.core.stalls.watchdog import StackSample
from otel_train._internal.hardware.peaks import peak_flops
from otel_train._internal.schema.settings import Settings


class FakeRun:
    def __init__(self, **settings):
        self.now = 1000.0
        self.run = Run(self.now, Settings(**settings))
        self.emit = Emitter(lambda fact: self.run.take([fact]))
        self.optimizer = facts.Optimizer("fake")
        self._reader = FigureReader(self.run, peak_flops)

    def spend(self, seconds):
        self.now += seconds
        return self.now - seconds, self.now

    def new_pass(self, loader=1):
        return facts.Pass(loader, self.now)

    def fetch(self, data, seconds=0.0, samples=4):
        self.emit.fetch(*self.spend(seconds), data, samples)

    def end_pass(self, data):
        self.emit.pass_end(self.now, self.now, data, True)

    def forward(self, seconds=0.0, tokens=None, training=True, **call):
        self.emit.forward(*self.spend(seconds), facts.Call(1, training, training, **call), tokens, False)

    def backward(self, seconds=0.0, loss=1.0):
        self.emit.backward(*self.spend(seconds), loss, None, False)

    def update(self, seconds=0.0):
        self.emit.update(*self.spend(seconds), self.optimizer, 1, [0.1])

    def step(self, seconds=1.0, loss=1.0, **forward):
        self.forward(seconds / 4, **forward)
        self.backward(seconds / 2, loss)
        self.update(seconds / 4)

    def evaluate(self, seconds):
        scope = Evaluation(self.now)
        self.emit.scope_begin(scope)
        self.emit.scope_end(scope, self.spend(seconds)[1])

    def save(self, seconds, **checkpoint):
        self.emit.checkpoint(Checkpoint(*self.spend(seconds), **checkpoint))

    def save_file(self, path, seconds=0.0, finite=True, **checkpoint):
        """A real file, since only one that is there is recommended."""
        path = Path(path).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(self.now).ljust(20 + self.run.steps.done() % 1000))  # clocks may be too coarse to differ
        stamp = None if checkpoint.get("error") else stamp_of(str(path), is_closed=True)
        self.save(seconds, path=str(path), stamp=stamp, finite=finite, **checkpoint)
        return self

    def wait(self, seconds, hook=None, **seen):
        """Time passes in a hook of that phase, or in none, while the watchdog looks twice a second."""
        start = self.now
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            self.run.tick(self.now)
            self.run.watchdog.look(self.now, self.run.activity(hook), lambda: StackSample("the stack", **seen))
        return start, self.now

    def anomalies(self, kind):
        return [anomaly for anomaly in self.run.anomalies.unsent if isinstance(anomaly, kind)]

    def figures(self):
        """As the next tick of the background thread would see them."""
        self.run.tick(self.now + 0.5)
        return self._reader.read(self.now)

    def finish(self):
        self.run.finish(self.now, "completed")
        return self._reader.read(self.now)

    def records(self, kind):
        return [record for record in self.run.tally.finished if isinstance(record, kind)]
