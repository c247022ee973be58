"""Steps on an accelerator's own clock. The host runs ahead of the work, so its times alone would mislead."""

from __future__ import annotations

import itertools
import math
from collections import deque
from typing import NamedTuple

from otel_train._internal.core.facts import PEER_WAIT, DeviceTimes
from otel_train._internal.core.figures.gpu_speed import medians
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.intervals import Step
from otel_train._internal.core.pending import PARTS_AT_ONCE, is_ready
from otel_train._internal.schema.phases import ON_DEVICE
from otel_train._internal.schema.thresholds import WARM_UP_STEPS

_RECENT_SAMPLES = 6
_JITTER_SAMPLES = 32
_BUSY_PHASES = (*ON_DEVICE, "other", PEER_WAIT)
_MAY_BE_WAIT_FREE = (*ON_DEVICE, "other")


class _Sample(NamedTuple):
    phases: dict[str, float]
    hidden_wait: float  # the host waited for data while the device had work


class DeviceTimeline:
    def __init__(self, phase_times: PhaseTimes) -> None:
        self.peer_wait: float | None = None  # the device's wait for DDP's all-reduce, over all steps
        self._phase_times = phase_times
        self._samples: deque[_Sample] = deque(maxlen=_RECENT_SAMPLES)
        self._own_work: deque[float] = deque(maxlen=_JITTER_SAMPLES)
        self._settled = 0
        self._shares: dict[str, float] = {}
        self._hidden_wait = 0.0
        self._left_at = self._lag = 0.0  # the latest step's end on the host, and how far the device was behind
        self._latest_number: int | None = None

    def settle(self, step: Step) -> None:
        """Count the phases of a step whose device times have arrived, and give it its real duration."""
        times = step.device_times
        host_seconds, host_wait = step.duration, max(step.seconds["data"], step.waited)
        intervals = [each.value for each in times if each.value is not None]
        follows_on = self._latest_number == step.number - step.count and len(intervals) == len(times)
        self._latest_number = step.number
        lag = times[-1].lag if follows_on else 0.0
        if follows_on:
            # The device is idle after a pause, so any lag since then belongs to this step.
            step.duration = min(sum(intervals), host_seconds + lag) if step.after_pause else sum(intervals)
        self._left_at, self._lag = step.end, lag

        timed = [each.phases for each in times if each.phases is not None]
        own: dict[str, float] = {}
        if (
            follows_on
            and len(timed) == len(times)
            and not (step.after_pause or step.stalled or step.seconds["compilation"])
        ):
            own = {phase: sum(each.get(phase, 0.0) for each in timed) for phase in ("data", *_BUSY_PHASES)}
            if self.peer_wait is None and any(PEER_WAIT in each for each in timed):
                self.peer_wait = 0.0
            self._note_collectives(times)
            self._learn(_Sample(own, max(0.0, host_wait - own["data"])))
        self._settled += 1
        if timed and self._settled > WARM_UP_STEPS:
            self._own_work.extend([own["forward"] + own["backward"]] if own else [])
            fixed_work = medians(stretch for each in times for stretch in each.fixed_work)
            self._phase_times.windows.add_sample(fixed_work, self._jitter())
        data = own["data"] if own else max(0.0, host_wait - self._hidden_wait)
        self._add_step(step, host_seconds, data, _shares([own]) if own else self._shares)
        # A span shows only what was measured for its own step.
        step.seconds.update({phase: own.get(phase, 0.0) for phase in ON_DEVICE})
        step.seconds["backward"] += own.get(PEER_WAIT, 0.0)
        step.peer_waits = {"backward": own[PEER_WAIT]} if own and self.peer_wait is not None else None

    def close(self, now: float) -> None:
        """Count the work that was still queued after the last step, unless a pause has waited for it."""
        if self._lag and self._phase_times.accounted_until <= self._left_at:
            self._add_step(Step(), min(self._lag, now - self._left_at), 0.0, self._shares)

    def _add_step(self, step: Step, seconds: float, data: float, shares: dict[str, float]) -> None:
        step.seconds["data"] = min(data, seconds)
        on_host = sum(each for phase, each in step.seconds.items() if phase not in ON_DEVICE)
        busy = max(0.0, seconds - step.stalled - on_host)
        step.seconds.update({phase: busy * shares.get(phase, 0.0) for phase in ON_DEVICE})
        if self.peer_wait is not None:
            waited = busy * shares.get(PEER_WAIT, 0.0)
            step.seconds["backward"] += waited
            step.peer_waits, self.peer_wait = {"backward": waited}, self.peer_wait + waited
        self._phase_times.add_step(step, seconds)

    def _jitter(self) -> float | None:
        """By how much the work differs from one timed step to the next."""
        changes = [(later - earlier) ** 2 for earlier, later in itertools.pairwise(self._own_work)]
        return math.sqrt(sum(changes) / len(changes)) if changes else None

    def _note_collectives(self, times: tuple[DeviceTimes, ...]) -> None:
        windows = self._phase_times.windows
        free = set(_MAY_BE_WAIT_FREE if windows.wait_free is None else windows.wait_free)
        for each in times:
            free -= free if each.with_collectives is None else set(each.with_collectives)
        windows.wait_free = tuple(phase for phase in _MAY_BE_WAIT_FREE if phase in free)

    def _learn(self, sample: _Sample) -> None:
        self._samples.append(sample)
        self._shares = _shares([each.phases for each in self._samples])
        self._hidden_wait = sum(each.hidden_wait for each in self._samples) / len(self._samples)


def fewer_device_times(times: tuple[DeviceTimes, ...]) -> tuple[DeviceTimes, ...]:
    """Merge the oldest entries, so that a step that never ends takes bounded memory."""
    arrived = [] if len(times) < PARTS_AT_ONCE else list(itertools.takewhile(is_ready, times))
    if not arrived:
        return times
    oldest, known = DeviceTimes(), [each.value for each in arrived if each.value is not None]
    oldest.value = sum(known) if len(known) == len(arrived) else None
    oldest.lag, oldest.ready = arrived[-1].lag, True
    return oldest, *times[len(arrived) :]


def _shares(samples: list[dict[str, float]]) -> dict[str, float]:
    seconds = {phase: sum(each[phase] for each in samples) for phase in _BUSY_PHASES}
    total = sum(seconds.values())
    return {phase: each / total for phase, each in seconds.items()} if total else {}
