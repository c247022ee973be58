"""What only a rank itself knows of its trouble, as metrics. The alerting rules set the ranks' side by side."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from otel_train._internal.core.facts import Replica
from otel_train._internal.core.figures.recent_work import Work, peer_group
from otel_train._internal.core.figures.snapshot import Figures
from otel_train._internal.core.health import judgements
from otel_train._internal.core.health.anomalies import MemoryGrowth
from otel_train._internal.core.pending import value_of
from otel_train._internal.core.stalls.activity import is_news
from otel_train._internal.core.stalls.peer_waits import INDIRECT, RENDEZVOUS
from otel_train._internal.core.stalls.progress import Progress
from otel_train._internal.host.endings import LIBRARY_ERRORS, Ending
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.host.stacks import users_line
from otel_train._internal.schema import catalog, mistakes, thresholds
from otel_train._internal.sinks.points import Point, known
from otel_train._internal.sinks.sink import Update

_MAX_UPDATES_APART = 1_000_003  # of two replicas' looks: puts both counts in one number


class Condition(NamedTuple):
    name: str  # of `catalog.CONDITIONS`
    phase: str | None = None
    collective: str | None = None
    after_loop: bool = False
    error: str | None = None
    location: str | None = None
    waits: str | None = None
    is_overdue: bool = False
    groups: tuple[Progress, ...] = ()
    neighbour_gone: bool | None = None


def standstill_of(figures: Figures, world_size: int) -> Condition | None:
    """The watchdog's word on a rank that is taking no steps. Nobody waits for a lone rank, so only its stall counts."""
    if (still := figures.health.standstill) is None or (world_size == 1 and still.activity != "stalled"):
        return None
    name, peers = still.activity, still.peers
    if not is_news(name, excused=still.excused, is_long=still.is_long, runs_ahead=peers.runs_ahead):
        return None
    waits = None
    if name == "waiting" and not still.is_long:
        name, waits = "busy", "likely"
    elif name != "waiting" and peers.waiting is None and world_size > 1:
        waits = "likely" if peers.syncing else "maybe"
    collective = peers.collective.name if name == "waiting" and peers.collective else None
    error, location = peers.error if name == "waiting" and peers.error else (None, None)
    location = users_line(still.stack) if name in ("stalled", "idle") or collective in INDIRECT else location
    phase = None if still.left_loop else still.phase
    said = Condition(name, phase, collective, still.left_loop, error, location, waits, still.is_overdue)
    return said._replace(groups=peers.groups, neighbour_gone=peers.neighbour_gone)


class Conditions:
    def __init__(self, identity: Identity, figures: Figures) -> None:
        self._identity, self._figures = identity, figures
        self._condition: Condition | None = None
        self._first_look: Replica | None = None
        self._last_look: Replica | None = None
        self._memory_grew_until = 0.0

    def follow(self, update: Update, figures: Figures) -> None:
        for look in update.replicas:
            is_new = self._first_look is None or self._first_look.group != look.group
            self._first_look, self._last_look = look if is_new else self._first_look, look
        if any(isinstance(each, MemoryGrowth) for each in update.anomalies):
            self._memory_grew_until = update.at + thresholds.RECENT_MINUTES * 60
        if update.end is not None:
            self._condition = self._at_end(figures, update.end.ending)
        elif figures.state == "running":
            self._condition = standstill_of(figures, self._identity.world_size) or self._lasting(figures, update.at)
        else:
            self._condition = None
        self._figures = figures

    def points(self) -> Iterator[Point]:
        figures, condition, look = self._figures, self._condition, self._last_look
        if condition is not None:
            attributes = {
                catalog.CONDITION_NAME: condition.name,
                catalog.PHASE_NAME: condition.phase,
                catalog.COLLECTIVE_NAME: condition.collective,
                catalog.AFTER_LOOP: "yes" if condition.after_loop else None,
                catalog.ERROR_TYPE: condition.error,
                catalog.LOCATION: condition.location,
                catalog.WAITS: condition.waits,
                catalog.NEIGHBOUR_GONE: "yes" if condition.neighbour_gone else None,
                catalog.OVERDUE: "yes" if condition.is_overdue else None,
            }
            yield catalog.RUN_CONDITION, figures.step_number, known(attributes)
            for each in condition.groups:
                yield catalog.COLLECTIVES_ISSUED, each.issued, {catalog.COLLECTIVE_GROUP: each.group}
                yield catalog.COLLECTIVES_CHECKSUM, each.checksum, {catalog.COLLECTIVE_GROUP: each.group}
            if condition.collective == RENDEZVOUS.name:
                yield catalog.JOINING_RANK, self._identity.rank, {}
        if figures.work is not None and self._identity.world_size > 1:
            yield from self._work_points(figures, figures.work)
        if look is not None and look.sums and None not in (sums := [value_of(each) for each in look.sums]):
            group = {catalog.REPLICA_GROUP: look.group}
            yield catalog.REPLICA_POSITION, look.collectives * _MAX_UPDATES_APART + look.updates, {**group}
            for part in range(min(2, len(sums))):  # one tensor may differ by design, so it takes both halves
                if math.isfinite(total := sum(filter(None, sums[part::2]))):
                    yield catalog.REPLICA_CHECKSUM, total, {**group, catalog.REPLICA_PART: part}

    def _work_points(self, figures: Figures, work: Work) -> Iterator[Point]:
        for phase, seconds in work.seconds.items():
            if seconds or phase not in ("rollout", "compilation"):
                wait_free = "yes" if phase in figures.wait_free else None
                yield catalog.STEP_WORK, seconds, known({catalog.PHASE_NAME: phase, catalog.WAIT_FREE: wait_free})
        role, look = figures.role, self._last_look
        peers = peer_group(
            self._identity.rank,
            figures.stages.share.place if figures.stages else None,
            role.data if role and role.tensor else None,
            figures.parameters.size if figures.parameters else None,
            figures.point_to_point,
            look.group if look else None,
        )
        accelerated = figures.devices is not None and figures.devices.accelerated
        timed = "none" if not work.has_waits else "some" if accelerated else "all"
        yield catalog.STEP_WORK_MARGIN, work.margin, {catalog.PEER_GROUP: peers, catalog.TIMED_WAITS: timed}
        if accelerated:
            yield catalog.STEP_CPU_WAIT, work.margin_for_cpu, {}
        for key, seconds in work.on_gpu.items():
            yield catalog.GPU_WORK, seconds, {catalog.WORK_KIND: key.kind, catalog.WORK_SHAPES: key.shapes}

    def _lasting(self, figures: Figures, now: float) -> Condition | None:
        health, work, first, last = figures.health, figures.work, self._first_look, self._last_look
        if first and last and first is not last and first.collectives == last.collectives:  # noqa: SIM102
            if not last.sums or list(map(value_of, first.sums)) != list(map(value_of, last.sums)):
                return Condition("unsynchronized")
        is_inert = judgements.main_inert_reason(health.inert_steps, health.skipped_steps or 0, figures.steps)
        if is_inert and mistakes.NOT_LEARNING not in figures.skipped_checks:
            return Condition("not_learning")
        if now < self._memory_grew_until:
            return Condition("memory_growing")
        if work is not None and work.garbage_collection > thresholds.GC_BOUND_SHARE:
            return Condition("gc_bound")
        return Condition("cpu_starved") if work is not None and work.cpu_wait > thresholds.CPU_STARVED_SHARE else None

    def _at_end(self, figures: Figures, ending: Ending) -> Condition | None:
        if figures.state == "completed":
            planned, source = figures.planned_steps, figures.sources.get("planned_steps", "")
            is_missed = planned and not figures.stop_reason and judgements.is_well_short(figures.step_number, planned)
            is_certain = judgements.is_plan_certain(source, figures.exited_in_loop)
            return Condition("stopped_early") if is_missed and is_certain else None
        before = self._condition if figures.step_number == self._figures.step_number else None
        if ending.timed_out:
            return Condition("timed_out")
        if before is not None and (before.name == "stalled" or before.error):
            return before
        if before is not None and before.name == "idle" and figures.state == "interrupted":
            return before
        waits = "yes" if before and before.name == "waiting" else before.waits if before else None
        last = Condition("interrupted", error=figures.error, waits=waits, groups=before.groups if before else ())
        if figures.state == "interrupted":
            return last._replace(after_loop=ending.left_loop)
        last = last._replace(phase=ending.phase or (None if figures.steps else "startup"))
        if ending.loader_worker:
            return Condition("failed", ending.phase, error=figures.error, location=ending.location)
        if ending.by_peer or waits == "yes":
            return last._replace(name="peer_failed", groups=figures.health.groups)
        name = "library_failed" if figures.error in LIBRARY_ERRORS else "failed"
        return last._replace(name=name, location=ending.location)
