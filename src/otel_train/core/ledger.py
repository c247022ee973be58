"""Where the time went. Each second of a run is booked once."""

from __future__ import annotations

from collections import deque

from otel_train.core.records import Step

_MAX_PAUSES = 1024


class Ledger:
    def __init__(self, start: float) -> None:
        self.start = start
        self.last_pause_end = start
        self._last_step_end: float | None = None
        self._pauses: deque[tuple[float, float, float]] = deque()  # start, end, seconds; not in a step yet
        self._startup = self._data = self._forward = self._backward = self._optimizer = self._other = 0.0
        self._paused = {"evaluation": 0.0, "checkpoint": 0.0}

    @property
    def booked_until(self) -> float:
        return max(self.last_pause_end, self._last_step_end or self.start)

    def pause(self, phase: str, start: float, end: float) -> None:
        """Book an evaluation or a checkpoint, less any pause inside it that is booked already."""
        seconds = end - start
        pauses = self._pauses
        later = []
        while pauses and pauses[-1][1] > start:
            later.append(pauses.pop())
            other_start, other_end, other_seconds = later[-1]
            seconds -= max(0.0, min(min(end, other_end) - max(start, other_start), other_seconds))
        seconds = max(seconds, 0.0)
        self._paused[phase] += seconds
        pauses.extend(sorted([*later, (start, end, seconds)], key=lambda pause: pause[1]))
        if len(pauses) > _MAX_PAUSES:
            oldest, second = pauses.popleft(), pauses.popleft()
            pauses.appendleft((oldest[0], second[1], oldest[2] + second[2]))
        self.last_pause_end = max(self.last_pause_end, end)

    def start_of(self, began: float) -> float:
        """Where the span of a step starts: at the end of whatever came before its first activity."""
        start = self._last_step_end
        if start is None:
            return max(began, self.start)
        for _, end, _ in self._pauses:
            if start < end <= began:
                start = end
        return start

    def step(self, step: Step, accelerated: bool) -> None:
        """Give a step its duration. Book it too, unless its device has yet to say how long it took."""
        previous_end = self._last_step_end
        if previous_end is None:
            self._startup = max(0.0, step.start - self.start - self._take_pauses(step.start))
            duration = step.end - step.start - self._take_pauses(step.end)
        else:
            duration = step.end - previous_end
            if self._pauses:
                paused = self._take_pauses(step.end)
                step.after_pause = paused > 0
                duration -= paused
        self._last_step_end = step.end
        step.duration = duration if duration > 0 else 0.0
        if not step.device_times:
            self._book_host_times(step, step.duration, accelerated)

    def close(self, unfinished: Step, end: float, accelerated: bool) -> None:
        """Book everything after the last step."""
        self._book_host_times(unfinished, max(0.0, end - self.start - sum(self.totals().values())), accelerated)

    def totals(self) -> dict[str, float]:
        """Seconds by phase. A phase that was never seen is left out."""
        totals = {
            "startup": self._startup,
            "data": self._data,
            "forward": self._forward,
            "backward": self._backward,
            "optimizer": self._optimizer,
            **self._paused,
            "other": self._other,
        }
        return {phase: seconds for phase, seconds in totals.items() if seconds > 0}

    def _book_host_times(self, step: Step, seconds: float, accelerated: bool) -> None:
        if step.waited > step.data:
            step.data = step.waited
        if accelerated:  # the host runs ahead of the work, so its times say little
            step.forward = step.backward = step.optimizer = 0.0
        self.book(step, seconds)

    def book(self, step: Step, seconds: float) -> None:
        named = step.data + step.forward + step.backward + step.optimizer
        if named > seconds:  # activity that straddles a step's boundary
            share = seconds / named
            step.data *= share
            step.forward *= share
            step.backward *= share
            step.optimizer *= share
            named = seconds
        self._data += step.data
        self._forward += step.forward
        self._backward += step.backward
        self._optimizer += step.optimizer
        self._other += seconds - named

    def _take_pauses(self, until: float) -> float:
        seconds = 0.0
        while self._pauses and self._pauses[0][0] < until:
            seconds += self._pauses.popleft()[2]
        return seconds
