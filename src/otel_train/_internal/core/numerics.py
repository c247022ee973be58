"""The health of a run's numbers: non-finite values, spikes, and updates that a gradient scaler skips."""

from __future__ import annotations

from collections import Counter, deque
from math import isfinite

from otel_train._internal.core.anomalies import Anomalies, NonFinite, Spike
from otel_train._internal.core.good_saves import is_good
from otel_train._internal.core.intervals import Checkpoint, Step
from otel_train._internal.core.pending import value_of
from otel_train._internal.core.scalars import MAX_NAMES
from otel_train._internal.core.spikes import SpikeDetector
from otel_train._internal.core.trained import Trained
from otel_train._internal.core.watched import WatchedNames
from otel_train._internal.schema.settings import Settings
from otel_train._internal.util.diagnostics import printable

_REMEMBERED_SAVES = 64
_REMEMBERED_STRETCHES = 64
_RECOVERY_STEPS = 100  # counted in steps, so that every rank takes the same NaN for a new one


class Numerics:
    def __init__(self, settings: Settings, anomalies: Anomalies, trained: Trained) -> None:
        self.nonfinite_steps = self.skipped_steps = 0
        self.first_nonfinite_step: int | None = None
        self.nonfinite_values: Counter[str] = Counter()
        self.unraised: NonFinite | None = None
        self._anomalies, self._trained = anomalies, trained
        self._saves: deque[Checkpoint] = deque(maxlen=_REMEMBERED_SAVES)
        self._bad_stretches: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_STRETCHES)  # of non-finite losses
        self._bad_until = -1
        self._still_bad = False
        self._bad_names: set[str] = set()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.watched = WatchedNames(settings.watch or ())
        self._detector = SpikeDetector(settings.spike_window, settings.spike_tolerance)

    def finite_loss(self, step: Step, loss: float) -> None:
        if self._still_bad and step.number > self._bad_until:
            self._still_bad = False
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
        found = self._found(loss, None, number, at)
        if number == self._bad_until:
            return
        self.nonfinite_steps += 1
        if self.first_nonfinite_step is None or number > self._bad_until + _RECOVERY_STEPS:
            self.first_nonfinite_step = number
        self._bad_until = number
        self._bad_stretches.append((self._bad_stretches.pop()[0] if self._still_bad else number, number))
        if not self._still_bad:
            self._still_bad = True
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
        self._saves.append(save)

    def _found(self, value: float, name: str | None, number: int, at: float) -> NonFinite:
        optimized = self._trained.framework is not None
        earlier = [stretch for stretch in self._bad_stretches if stretch[0] < number]
        good = [
            save
            for save in self._saves
            if is_good(save, number, optimized and name is None)
            and all(is_good(save, first, optimized) or save.step_number > last for first, last in earlier)
        ]
        found = NonFinite(number, at, value, name, good, self._saves)
        self.unraised = self.unraised or found
        return found
