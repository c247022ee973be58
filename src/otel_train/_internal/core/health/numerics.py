"""The health of a run's numbers: non-finite values, spikes, rises of the loss, and updates that a scaler skips."""

from __future__ import annotations

import operator
from collections import Counter, deque
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import repeat
from math import inf, isfinite

from otel_train._internal.core.figures.scalars import MAX_NAMES
from otel_train._internal.core.health.anomalies import Anomalies, NonFinite, Spike
from otel_train._internal.core.health.course import Course, Rise
from otel_train._internal.core.health.detectors import Detectors
from otel_train._internal.core.health.spikes import SpikeDetector
from otel_train._internal.core.intervals import Checkpoint, Step
from otel_train._internal.core.learning.origins import beginning, samples_in
from otel_train._internal.core.pending import value_of
from otel_train._internal.core.saves.worth import is_before_a_rise, is_good, weights_among
from otel_train._internal.core.steps.trained import Trained
from otel_train._internal.schema.settings import Settings
from otel_train._internal.schema.thresholds import RESTART_FACTOR
from otel_train._internal.util.diagnostics import printable

_REMEMBERED_SAVES = 64
_REMEMBERED_STRETCHES = 64
_SUM_MARGIN = 1.5
_RECOVERY_STEPS = 100  # counted in steps, so that every rank takes the same NaN for a new one
_MAX_WORDS = 5
_SOLVED_SHARE = 0.25


class Numerics:
    def __init__(self, settings: Settings, anomalies: Anomalies, trained: Trained, detectors: Detectors) -> None:
        self.nonfinite_steps = self.skipped_steps = 0
        self.first_nonfinite_step: int | None = None
        self.nonfinite_values: Counter[str] = Counter()
        self.unraised: NonFinite | None = None
        self._anomalies, self._trained, self._detectors = anomalies, trained, detectors
        self._saves: deque[Checkpoint] = deque(maxlen=_REMEMBERED_SAVES)
        self._bad_stretches: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_STRETCHES)  # of non-finite losses
        self._course, self._rate, self._micro_steps = Course(), inf, 1
        self._rise_to_first_nan: Rise | None = None
        self._bad_until = -1
        self._still_bad = False
        self._bad_names: set[str] = set()
        self._last_finite: Step | None = None
        self._first_size = self._last_size = 0.0  # of the losses that were not 0
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.watched = WatchedNames(settings.watch or ())
        self.spikes = SpikeDetector(settings.spike_window, settings.spike_tolerance)

    @property
    def has_come_down(self) -> bool:
        """Whether the last loss that was not 0 was far below the first."""
        return self._last_size < _SOLVED_SHARE * self._first_size

    def finite_loss(self, step: Step, loss: float) -> None:
        self._last_finite = step
        if loss:
            self._first_size, self._last_size = self._first_size or abs(loss), abs(loss)
        if self._still_bad and step.number > self._bad_until:
            self._still_bad = False
        self._detectors.divergence.run(self._follow_course, step, loss)
        self._detectors.spikes.run(self._look_for_spike, step, loss)

    def steady_losses(self, first_step: int, losses: list[float], work: Sequence[float], rates: Sequence[float]) -> int:
        """Takes in the losses up to any spike, or jump of the learning rate. Gives how many those are."""
        jumps = list(map(operator.gt, rates, map(operator.mul, [self._rate, *rates], repeat(RESTART_FACTOR))))
        losses = losses[: jumps.index(True)] if True in jumps else losses
        calm = self._detectors.spikes.run(self.spikes.take_calm, losses)
        if losses := losses[:calm]:
            self._last_size = abs(next(filter(None, reversed(losses)), self._last_size))
            self._rate = rates[len(losses) - 1] if rates else self._rate
            self._detectors.divergence.run(self._course.extend, first_step, losses, work)
        return len(losses)

    def _follow_course(self, step: Step, loss: float) -> None:
        course = self._course
        if step.sums_losses or step.seconds["rollout"]:
            course.measures_progress = False
        if type(rate := step.learning_rate) is float:
            if rate > self._rate * RESTART_FACTOR:
                course.restarted()
            self._rate = rate
        course.add(step.number, loss, value_of(step.tokens or step.samples) or step.micro_steps or 1)

    def _look_for_spike(self, step: Step, loss: float) -> None:
        usual = self.spikes.usual
        # A loss that sums its micro-batches jumps when a step has more of them.
        growth, self._micro_steps = step.micro_steps / self._micro_steps, step.micro_steps or 1
        if self.spikes.begins_with(loss) and not (growth > 1 and loss < usual * growth * _SUM_MARGIN):
            step.spike = True
            self._anomalies.add(Spike(step.number, step.end, loss, usual, samples_in(step.batches)))

    def check(self, step: Step, number: int, now: float) -> None:
        """Check those of a step's losses that have reached the host. The step need not be over."""
        for loss in (value_of(step.reported_loss), value_of(step.loss)):
            if loss is not None and not isfinite(loss) and not step.nonfinite:
                step.nonfinite = True
                self.nonfinite_loss(loss, step, number, step.end or now)

    def nonfinite_loss(self, loss: float, step: Step, number: int, at: float) -> None:
        self._detectors.nonfinite.run(self._count_nonfinite, loss, step, number, at)

    def _count_nonfinite(self, loss: float, step: Step, number: int, at: float) -> None:
        found = self._found(loss, None, number, at) if self.unraised is None or not self._still_bad else None
        if found is not None:
            before = self._last_finite
            found.began = beginning(step, before if before and before.number == number - 1 else None)
            found.needs_rerun = self._trained.accelerated and found.began.source is None
        if number == self._bad_until:
            return
        self.nonfinite_steps += 1
        if self.first_nonfinite_step is None or number > self._bad_until + _RECOVERY_STEPS:
            self.first_nonfinite_step = number
        self._bad_until = number
        self._bad_stretches.append((self._bad_stretches.pop()[0] if self._still_bad else number, number))
        if found is not None and not self._still_bad:
            self._still_bad = True
            self._anomalies.add(found)

    def watched_value(self, name: str, value: float, number: int, at: float) -> None:
        self._detectors.nonfinite.run(self._count_watched, printable(name), value, number, at)

    def _count_watched(self, name: str, value: float, number: int, at: float) -> None:
        if name not in self.nonfinite_values and len(self.nonfinite_values) >= MAX_NAMES:
            return
        if isfinite(value):
            self.nonfinite_values[name] += 0
            self._bad_names.discard(name)
            return
        self.nonfinite_values[name] += 1
        found = self._found(value, name, number, at) if self.unraised is None or name not in self._bad_names else None
        if found is not None and name not in self._bad_names:
            self._bad_names.add(name)
            self._anomalies.add(found)

    def rise(self) -> Rise | None:
        return self._rise_to_first_nan or self._detectors.divergence.run(self._course.rise)

    def saved(self, save: Checkpoint) -> None:
        save.in_a_rise = (
            rise := self._detectors.divergence.run(self._course.rise)
        ) is not None and rise.kind != "passing"
        self._saves.append(save)

    def _found(self, value: float, name: str | None, number: int, at: float) -> NonFinite:
        optimized = self._trained.framework is not None
        earlier = [stretch for stretch in self._bad_stretches if stretch[0] < number]
        rise = self._detectors.divergence.run(self._course.rise, ends_in_nan=True)
        if NonFinite not in self._anomalies.first:
            self._rise_to_first_nan = rise
        accepted = weights_among(self._saves)
        good = [
            save
            for save in self._saves
            if save.holds_weights is accepted
            and is_good(save, number, optimized and name is None)
            and is_before_a_rise(save, rise and rise.step)
            and all(is_good(save, first, optimized) or save.step_number > last for first, last in earlier)
        ]
        found = NonFinite(number, at, value, name, good, self._saves, rise and rise.step)
        self.unraised = self.unraised or found
        return found


class WatchedNames:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._unmatched = {at for at, pattern in enumerate(patterns) if pattern != "loss"}  # that is always watched
        self.seen: dict[str, bool] = {}

    def include(self, name: str) -> bool:
        if not self._patterns or (known := self.seen.get(name)) is False:
            return False
        known = known or self._match(name)
        if len(self.seen) < MAX_NAMES:
            self.seen[name] = known
        return known

    def unmatched(self) -> list[str]:
        return [self._patterns[at] for at in sorted(self._unmatched)]

    def _match(self, name: str) -> bool:
        """Spaces separate names in the setting, so adjacent words are also tried as one name, such as `train loss`."""
        found = False
        for start in range(len(self._patterns)):
            for end in range(start + 1, min(start + _MAX_WORDS, len(self._patterns)) + 1):
                if name == (pattern := " ".join(self._patterns[start:end])) or fnmatchcase(name, pattern):
                    self._unmatched -= set(range(start, end))
                    found = True
        return found
