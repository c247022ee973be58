"""Keeps what shows why a run is slow, and notes each cause that this rank can see alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from otel_train._internal.core.facts import MemoryParts
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.figures.rates import Totals
from otel_train._internal.core.speed import leaks, trends
from otel_train._internal.core.speed.lines import Lines, Stretch
from otel_train._internal.core.speed.step_samples import StepSamples, Work
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.util.wording import exact_size, share, short_duration

_MAX_READINGS, _MAX_REASONS = 512, 8
_JUDGING_SECONDS = 10.0, 600.0  # apart: a quarter of the run so far, within these
_OTHER_REASONS = "other reasons"


class Cause(NamedTuple):
    event: str
    steps: int  # the run's count at which it began, or else at which it was first seen
    text: str


class News(NamedTuple):
    """For the record."""

    stretches: list[Stretch]
    work: list[Work]
    memory: list[leaks.Usage]


class SpeedWatch:
    def __init__(self, phase_times: PhaseTimes, totals: Totals, steps: StepSamples) -> None:
        self.lines, self.steps = Lines(phase_times), steps
        self.standing: list[Cause] = []  # at the latest judgement
        self.announced: dict[str, Cause] = {}  # by the event
        self.unsent: list[Cause] = []
        self.memory_parts: MemoryParts | None = None
        self.sees_compilation = False
        self._recompilations: Counter[str] = Counter()  # by the reason, less its numbers
        self._latest_reasons: dict[str, str] = {}
        self._memory: deque[leaks.Usage] = deque(maxlen=_MAX_READINGS)
        self._unsent_memory: list[leaks.Usage] = []
        self._paces: list[trends.Pace] = []
        self._amounts: list[trends.Amounts] = []
        self._phase_times, self._totals = phase_times, totals
        self._due = phase_times.start + _JUDGING_SECONDS[0]

    def recompiled(self, reason: str) -> None:
        kind = re.sub(r"\d+", "", reason)
        if kind not in self._recompilations and len(self._recompilations) >= _MAX_REASONS:
            kind = reason = _OTHER_REASONS
        self._recompilations[kind] += 1
        self._latest_reasons[kind] = reason

    def recompilations(self) -> dict[str, int]:
        """By the latest reason of each kind, the commonest first."""
        return {self._latest_reasons[kind]: count for kind, count in self._recompilations.most_common()}

    def add_memory(self, usage: leaks.Usage) -> None:
        if not self._memory or usage.steps > self._memory[-1].steps:
            self._memory.append(usage)
            self._unsent_memory.append(usage)

    def take_news(self) -> News:
        news = News(self.lines.unsent, self.steps.unsent, self._unsent_memory)
        self.lines.unsent, self.steps.unsent, self._unsent_memory = [], [], []
        return news

    def tick(self, now: float, steps: int, is_last: bool) -> None:
        self.lines.settle(steps, is_last)
        totals = self._totals
        if not self._amounts or totals.steps > 1.02 * self._amounts[-1].steps:
            self._amounts.append(trends.Amounts(totals.steps, totals.flops, totals.tokens, totals.samples))
        if is_last or now >= self._due:
            self._due = now + min(max((now - self._phase_times.start) / 4, _JUDGING_SECONDS[0]), _JUDGING_SECONDS[1])
            self._judge(steps)

    def _judge(self, steps: int) -> None:
        windows, paces = self._phase_times.windows, self._paces
        paces += [
            trends.Pace(each.until, each.steps, each.seconds, each.cpu_wait or 0.0, each.work["compilation"])
            for each in windows.unjudged
            if each.until - each.steps >= thresholds.WARM_UP_STEPS
        ]
        windows.unjudged.clear()
        since = defaultdict(lambda: steps, {each.event: each.steps for each in self.standing})
        self.standing = []
        if slow := trends.slowdown(paces, self._amounts):
            times = (short_duration(each.step_seconds) for each in (slow.before, slow.after))
            self._add(catalog.SLOWED_DOWN_EVENT, slow.first, "a step has slowed from {} to {}".format(*times))
        if compiling := trends.compiling_share(paces):
            text = f"compilation goes on, and takes {share(compiling)} of a step"
            self._add(catalog.COMPILE_BOUND_EVENT, since[catalog.COMPILE_BOUND_EVENT], text)
        if part := self.steps.idle_share():
            text = f"ranks with more work are waited for, {share(part)} of a step"
            self._add(catalog.IMBALANCED_EVENT, since[catalog.IMBALANCED_EVENT], text)
        for leak in [] if compiling else leaks.leaks(list(self._memory))[:1]:
            text = f"the {leak.where}'s memory grows by {exact_size(leak.rate)} a step"
            self._add(catalog.MEMORY_LEAK_EVENT, since[catalog.MEMORY_LEAK_EVENT], text)

    def _add(self, event: str, steps: int, text: str) -> None:
        self.standing.append(cause := Cause(event, steps, text))
        if self.announced.setdefault(event, cause) is cause:
            self.unsent.append(cause)
