"""The health of a run's numbers: non-finite values, spikes, and updates that a gradient scaler skips."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from math import isfinite

from otel_train._internal.core.anomalies import Anomalies, NonFinite, Spike
from otel_train._internal.core.good_saves import good_saves
from otel_train._internal.core.intervals import Checkpoint, Step
from otel_train._internal.core.pending import value_of
from otel_train._internal.core.scalars import MAX_NAMES
from otel_train._internal.core.spikes import SpikeDetector
from otel_train._internal.core.watched import WatchedNames
from otel_train._internal.schema.settings import Settings
from otel_train._internal.util.diagnostics import printable

_REMEMBERED_SAVES = 16


class Numerics:
    def __init__(self, settings: Settings, anomalies: Anomalies) -> None:
        self.nonfinite_steps = self.skipped_steps = 0
        self.nonfinite_values: Counter[str] = Counter()
        self.unraised: NonFinite | None = None
        self._anomalies = anomalies
        self._saves: deque[Checkpoint] = deque(maxlen=_REMEMBERED_SAVES)
        self._bad_from = self._bad_until = -1  # the latest stretch of non-finite losses
        self._still_bad = False
        self._doubtful: Checkpoint | None = None  # a save gets here before the loss of the step that it follows
        self._bad_names: set[str] = set()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.watched = WatchedNames(settings.watch or ())
        self._detector = SpikeDetector(settings.spike_window, settings.spike_tolerance)

    def finite_loss(self, step: Step, loss: float) -> None:
        if self._still_bad and step.number > self._bad_until:
            self._still_bad = False
            if self._doubtful is not None and step.number <= self._doubtful.step_number:
                self._saves.append(self._doubtful)
            self._doubtful = None
        usual = self._detector.usual
        if self._detector.begins_with(loss):
            step.spike = True
            self._anomalies.add(Spike(step.number, step.end, loss, usual))

    def check(self, step: Step, number: int, now: float) -> None:
        """Check those of a step's losses that have reached the host. The step need not be over."""
        for loss in (value_of(step.reported_loss), value_of(step.loss)):
            if loss is not None and not isfinite(loss) and not step.nonfinite:
                step.nonfinite = True
                self.nonfinite_loss(loss, number, step.end or now)

    def nonfinite_loss(self, loss: float, number: int, at: float) -> None:
        self._keep_good(self._saves, lambda save: save.step_number >= number)
        found = self._found(loss, None, number, at)
        if number == self._bad_until:
            return
        self.nonfinite_steps += 1
        self._bad_until = number
        if not self._still_bad:
            self._still_bad, self._bad_from = True, number
            self._anomalies.add(found)

    def watched_value(self, name: str, value: float, number: int, at: float) -> None:
        name = printable(name)
        if name not in self.nonfinite_values and len(self.nonfinite_values) >= MAX_NAMES:
            return
        if isfinite(value):
            self.nonfinite_values[name] += 0
            self._bad_names.discard(name)
            return
        self.nonfinite_values[name] += 1
        found = self._found(value, name, number, at)
        if name not in self._bad_names:
            self._bad_names.add(name)
            self._anomalies.add(found)

    def saved(self, save: Checkpoint) -> None:
        bad = self._bad_from <= save.step_number and (self._still_bad or save.step_number <= self._bad_until)
        self._keep_good([*self._saves, save], lambda each: bad and each is save)
        if save.error or bad:
            self._doubtful = None if save.error or save.step_number <= self._bad_until else save

    def _keep_good(self, saves: Iterable[Checkpoint], has_bad_weights: Callable[[Checkpoint], bool]) -> None:
        self._saves = deque(good_saves(saves, has_bad_weights), maxlen=_REMEMBERED_SAVES)

    def _found(self, value: float, name: str | None, number: int, at: float) -> NonFinite:
        last_good = next((save for save in reversed(self._saves) if save.step_number < number), None)
        found = NonFinite(number, at, value, name, last_good)
        self.unraised = self.unraised or found
        return found
