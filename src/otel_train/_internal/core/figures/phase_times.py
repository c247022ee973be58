"""Where the time went. Each second of a run is counted in exactly one phase."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from otel_train._internal.core.figures.windows import Windows
from otel_train._internal.core.intervals import Block, Step
from otel_train._internal.schema import phases

_MAX_PAUSES, _MAX_LABELS = 1024, 16_384
_MODEL_CALLS = "forward", "evaluation"  # as the hooks name them. What a call was for is known only later


@dataclass
class _Stall:
    start: float
    end: float
    unclaimed: float = 0.0  # seconds that are yet to be taken out of the step or pause around them


class PhaseTimes:
    def __init__(self, start: float) -> None:
        self.start = start
        self.last_pause_end = start
        self.windows = Windows()
        self.labels: deque[tuple[float, float, str]] = deque(maxlen=_MAX_LABELS)  # for the samples of the stack
        self._compilations: deque[tuple[float, float, str | None]] = deque(maxlen=_MAX_LABELS)  # not counted yet
        self._first_step_end = 0.0
        self._last_step_end: float | None = None
        self._pauses: deque[tuple[float, float, float]] = deque()  # start, end, seconds; not in a step yet
        self._totals = dict.fromkeys(phases.NAMES, 0.0)
        self._stalls: list[_Stall] = []

    @property
    def accounted_until(self) -> float:
        return max(self.last_pause_end, self._last_step_end or self.start)

    @property
    def step_ends(self) -> tuple[float, float] | None:
        """The first and the latest."""
        return None if self._last_step_end is None else (self._first_step_end, self._last_step_end)

    def compiled(self, start: float, end: float, phase: str | None) -> None:
        """It is taken out of the start, the pause or the step that it turns out to be in."""
        waiting, start = self._compilations, max(start, self.accounted_until)
        while waiting and waiting[-1][1] > start:
            start = min(start, waiting.pop()[0])
        if start < end:
            waiting.append((start, end, phase))
            self.labels.append((start, end, "compilation"))

    def pause(self, phase: str, start: float, end: float) -> None:
        """Count an evaluation or a checkpoint, less any pause inside it that is counted already."""
        seconds = end - start
        pauses = self._pauses
        later = []
        while pauses and pauses[-1][1] > start:
            later.append(pauses.pop())
            other_start, other_end, other_seconds = later[-1]
            seconds -= max(0.0, min(min(end, other_end) - max(start, other_start), other_seconds))
        seconds = max(seconds, 0.0)
        self._totals[phase] += max(0.0, seconds - self._take_stalls(start, end) - self._count_compiling(start, end))
        self.labels.append((start, end, phase))
        pauses.extend(sorted([*later, (start, end, seconds)], key=lambda pause: pause[1]))
        if len(pauses) > _MAX_PAUSES:
            oldest, second = pauses.popleft(), pauses.popleft()
            pauses.appendleft((oldest[0], second[1], oldest[2] + second[2]))
        self.last_pause_end = max(self.last_pause_end, end)

    def move(self, seconds: float, source: str, goal: str) -> None:
        """For time that has been counted in the wrong phase."""
        seconds = min(seconds, self._totals[source])
        self._totals[source] -= seconds
        self._totals[goal] += seconds

    def unpaused(self, start: float, end: float) -> float:
        """The seconds between two moments of the step under way, less its pauses."""
        paused = sum(
            min(seconds, min(end, to) - max(start, since))
            for since, to, seconds in self._pauses
            if since < end and to > start
        )
        return max(0.0, end - start - paused)

    def stall(self, start: float, until: float) -> None:
        """Count a stall as far as it has lasted."""
        if not self._stalls or self._stalls[-1].start != start:
            self._stalls.append(_Stall(start, start))
        stall = self._stalls[-1]
        if (more := until - stall.end) > 0:
            self.labels.append((stall.end, until, "stalled"))
            stall.end = until
            stall.unclaimed += more
            self._totals["stalled"] += more

    def step_begins(self, step: Step) -> float:
        """Where the duration of the step that is about to end is counted from."""
        return step.start if self._last_step_end is None else self._last_step_end

    def start_of(self, began: float) -> float:
        """Where the span of a step starts: at the end of whatever came before its first activity."""
        start = self._last_step_end
        if start is None:
            return max(began, self.start)
        for _, end, _ in self._pauses:
            if start < end <= began:
                start = end
        return start

    def end_step(self, step: Step, accelerated: bool) -> None:
        """Set a step's duration, and count its phases unless they are to come from device events."""
        previous_end = self._last_step_end
        if previous_end is None:
            accounted = self._take_pauses(step.start) + self._take_stalls(self.start, step.start)
            accounted, self._first_step_end = accounted + self._count_compiling(self.start, step.start), step.end
            self._totals["startup"] = max(0.0, step.start - self.start - accounted)
            duration = step.end - step.start - self._take_pauses(step.end)
        else:
            duration = step.end - previous_end
            if self._pauses:
                paused = self._take_pauses(step.end)
                step.after_pause = paused > 0
                duration -= paused
        if self._stalls:
            step.stalled = self._take_stalls(self.start, step.end)
            self._stalls = [stall for stall in self._stalls if stall.end > step.end]
        self._last_step_end = step.end
        step.duration = duration if duration > 0 else 0.0
        if self._compilations:
            self._give_compiling(step, step.end, step.duration)
        if not step.device_times:
            self._add_host_times(step, step.duration, accelerated)

    def close(self, unfinished: Step, end: float, accelerated: bool) -> None:
        """Count everything after the last step."""
        unfinished.stalled = self._take_stalls(self.start, end)
        if unfinished.began is None:
            self._count_compiling(self.start, end)
        unaccounted = max(0.0, end - self.start - sum(self.totals().values()))
        self.windows.close()
        if self._last_step_end is None and unfinished.began is None and not unfinished.start:
            self._totals["startup"] += unaccounted
            return
        self._give_compiling(unfinished, end, unaccounted + unfinished.stalled)
        self._add_host_times(unfinished, unaccounted + unfinished.stalled, accelerated)

    def totals(self) -> dict[str, float]:
        """Seconds by phase. A phase that was never seen is left out."""
        return {phase: seconds for phase, seconds in self._totals.items() if seconds > 0}

    def _add_host_times(self, step: Step, seconds: float, accelerated: bool) -> None:
        if step.waited > step.seconds["data"]:
            step.seconds["data"] = step.waited
        if accelerated:  # the host runs ahead of the work, so its times say little
            step.seconds.update(dict.fromkeys(phases.ON_DEVICE, 0.0))
        self.add_step(step, seconds)

    def add_step(self, step: Step, seconds: float) -> None:
        own, totals = step.seconds, self._totals
        if step.stalled:
            seconds = max(0.0, seconds - step.stalled)
            if sum(own.values()) > seconds:  # the hook that was timed across the stall has far too much
                longest = max(own, key=own.__getitem__)
                own[longest] = max(0.0, own[longest] - step.stalled)
        named = sum(own.values())
        if named > seconds:  # activity that straddles a step's boundary
            own.update({phase: each * seconds / named for phase, each in own.items()})
            named = seconds
        for phase, each in own.items():
            totals[phase] += each
        totals["other"] += seconds - named
        if step.number and step.error is None:  # not the work after the last step
            self.windows.add(step.count, seconds, own, step.peer_waits)

    def is_settled_at(self, step_end: float) -> bool:
        """Whether no pause or stall has come since that step."""
        return self.accounted_until == step_end and not (self._pauses or self._stalls or self._compilations)

    def add_steady(self, block: Block, steps: int) -> None:
        """The block's first so many."""
        totals = self._totals
        self._last_step_end = block.ends[steps - 1]
        totals["other"] += sum(block.durations[:steps])
        for phase, column in block.seconds.items():
            totals[phase] += (seconds := sum(column[:steps]))
            totals["other"] -= seconds
        self.windows.add_steady(block, steps)

    def _take_compilations(self, start: float, end: float) -> list[tuple[float, str | None]]:
        """The seconds of each between those moments, with the phase of the hook around it."""
        taken, kept = [], []
        for since, until, phase in self._compilations:
            if (seconds := min(until, end) - max(since, start)) > 0:
                taken.append((seconds, phase))
            if since < start:
                kept.append((since, min(until, start), phase))
            if until > end:
                kept.append((max(since, end), until, phase))
        self._compilations.clear()
        self._compilations.extend(kept)
        return taken

    def _count_compiling(self, start: float, end: float) -> float:
        """Outside the steps."""
        seconds = sum(each for each, _ in self._take_compilations(start, end))
        self._totals["compilation"] += seconds
        return seconds

    def _give_compiling(self, step: Step, end: float, duration: float) -> None:
        own = step.seconds
        for seconds, phase in self._take_compilations(self.start, end):
            phase = max(("forward", "rollout"), key=own.__getitem__) if phase in _MODEL_CALLS else phase
            own["compilation"] += seconds
            if phase in own:
                own[phase] = max(0.0, own[phase] - seconds)
        # No hook says that it is inside an update, or a compiled function that is no model.
        if own["compilation"] and (excess := sum(own.values()) - duration) > 0:
            longest = max(own.keys() - {"compilation"}, key=own.__getitem__)
            own[longest] = max(0.0, own[longest] - excess)

    def _take_stalls(self, start: float, end: float) -> float:
        seconds = 0.0
        for stall in self._stalls:
            overlap = max(0.0, min(min(end, stall.end) - max(start, stall.start), stall.unclaimed))
            stall.unclaimed -= overlap
            seconds += overlap
        return seconds

    def _take_pauses(self, until: float) -> float:
        seconds = 0.0
        while self._pauses and self._pauses[0][0] < until:
            seconds += self._pauses.popleft()[2]
        return seconds
