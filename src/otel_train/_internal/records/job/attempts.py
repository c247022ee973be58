"""A job's attempts as one story: one numbering of steps, one clock, one curve for each value and one cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from otel_train._internal.records import curves
from otel_train._internal.records.arithmetic import total
from otel_train._internal.records.curves import Curve, Scalar
from otel_train._internal.records.job.restarts import Link
from otel_train._internal.records.overview import Overview, overview
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema.curve_names import LOSS
from otel_train._internal.schema.record_format import Attributes

_SUMMED = "elapsed_seconds", "device_seconds", "steps"
# An attempt that died before its first step has none of these, and leaves the job's known.
_SUMMED_OVER_STEPS = (
    "samples",
    "tokens",
    "flops",
    "generated_tokens",
    "environment_steps",
    "energy_joules",
    "peer_wait_seconds",
)


class Attempt(NamedTuple):
    number: int  # from 1
    run: RecordedRun
    figures: Overview
    begins: float  # the seconds that the attempts before it ran for
    kept_until: float  # the job went back on its later steps. Infinite for the last attempt that trained

    @property
    def thrown_away(self) -> int:
        return int(max(0, self.run.step - max(self.kept_until, self.run.lead.start_step)))


class Job:
    """`only`: the place of one attempt that is to stand alone. It keeps the job's step numbers."""

    def __init__(
        self, links: Sequence[Link], read: Callable[[Link, bool], RecordedRun], only: int | None = None
    ) -> None:
        """`read` is told whether the run is the last of those shown, whose verdict is the job's."""
        self.links, self.only = links, only
        shown = len(links) - 1 if only is None else only
        self._runs = [read(link, at == shown) for at, link in enumerate(links)]
        for link, run in zip(links, self._runs, strict=True):
            if link.resumes is not None and link.resumed_at:
                run.resumes = self._runs[link.resumes], link.resumed_at
        self.run = self._runs[shown]
        self._sum_up()

    def catch_up(self) -> None:
        self.run.catch_up()
        self._sum_up()

    def _sum_up(self) -> None:
        self.every: list[Attempt] = []
        begins = 0.0
        for number, (run, kept) in enumerate(zip(self._runs, _kept_until(self.links), strict=True), 1):
            self.every.append(Attempt(number, run, overview(run), begins, kept))
            begins += run.elapsed
        alone = None if self.only is None else self.every[self.only]._replace(begins=0.0, kept_until=math.inf)
        self.attempts = [alone] if alone else self.every
        self.figures = summed([each.figures for each in self.attempts])

    @property
    def hyperparameters(self) -> Attributes:
        """The latest options. An optimizer's values are the first attempt's, since a resume loads changed ones."""
        every = [each.run.lead.hyperparameters for each in self.attempts if each.run.lead.hyperparameters] or [{}]
        return every[-1] | {name: value for name, value in every[0].items() if name.startswith("optimizer.")}

    def scalars(self, latest_only: bool = False) -> dict[str, Scalar]:
        """Of the steps that were kept."""
        if len(self.attempts) == 1:
            found = curves.scalars(self.run, latest_only)
        else:
            ranks = {name: rank for each in self.attempts for name, rank in curves.sources(each.run).items()}
            found = {name: curves.scalar_of(curve, ranks[name]) for name, curve in self.curves().items()}
        if LOSS in found and len(self.run.ranks) > 1 and self.figures.steps and self.figures.loss is not None:
            found[LOSS] = replace(found[LOSS], last=self.figures.loss)  # the mean of the ranks
        return found

    def curves(self, names: Collection[str] | None = None) -> dict[str, Curve]:
        """Of the steps that were kept."""
        parts: dict[str, list[Curve]] = {}
        for attempt, name, curve in self.pieces(names):
            # A resumed run may evaluate what it has loaded, at a step that has a value already.
            kept = curve.between(parts[name][-1].steps[-1] if name in parts else -1, attempt.kept_until)
            if len(kept.steps) and attempt.kept_until > attempt.run.lead.start_step:
                parts.setdefault(name, []).append(kept)
        return {name: curves.joined(each) for name, each in parts.items()}

    def curve(self, name: str) -> Curve | None:
        return self.curves([name]).get(name)

    def pieces(self, names: Collection[str] | None = None) -> Iterator[tuple[Attempt, str, Curve]]:
        """Each attempt's own curves, on the job's clock."""
        for attempt in self.attempts:
            for name, curve in curves.curves(attempt.run, names).items():
                yield attempt, name, curve.later_by(attempt.begins)

    def cost_until(self, seconds: float) -> float | None:
        """Each attempt has its own devices and price."""
        begun = [each for each in self.attempts if each.begins < seconds] or self.attempts[:1]
        prices = [each.figures.price_per_hour for each in begun]
        if self.figures.currency is None or None in prices:
            return None
        spent = (min(seconds - each.begins, each.figures.elapsed_seconds) for each in begun)
        return sum((price or 0.0) * part / 3600 for price, part in zip(prices, spent, strict=True))


def _kept_until(links: Sequence[Link]) -> list[float]:
    """Follows the checkpoints back from the last attempt. An attempt that is not on that way has kept nothing."""
    kept: list[float] = [link.resumed_at for link in links]
    at: int | None = max((at for at, link in enumerate(links) if link.resumes is not None), default=0)
    limit = math.inf
    while at is not None:
        kept[at], limit, at = limit, min(limit, links[at].resumed_at), links[at].resumes
    return kept


def summed(every: list[Overview]) -> Overview:
    """Amounts are those of all the attempts. Rates, the plan and the state are the last one's."""
    *earlier, last = every
    if not earlier:
        return last
    stepped = [each for each in every if each.steps] or every
    sums: dict[str, Any] = {name: total(getattr(each, name) for each in every) for name in _SUMMED}
    sums |= {name: total(getattr(each, name) for each in stepped) for name in _SUMMED_OVER_STEPS}
    phases: Any = Counter()
    for each in every:
        phases.update(each.phase_seconds)
    is_priced = len({each.currency for each in every}) == 1
    spent = total(each.cost for each in earlier) if is_priced else None
    return replace(
        last,
        **sums,
        started=every[0].started,
        step=stepped[-1].step,
        planned_steps=stepped[-1].planned_steps,
        phase_seconds=dict(phases),
        cost=total([spent, last.cost]),
        projected_seconds=total([sums["elapsed_seconds"], last.remaining_seconds]),
        projected_cost=total([spent, last.projected_cost]),
    )
