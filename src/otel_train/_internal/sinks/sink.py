"""What a sink is, and what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from otel_train._internal.core.facts import Attribute, Replica
from otel_train._internal.core.figures.curves import Point
from otel_train._internal.core.figures.snapshot import Figures
from otel_train._internal.core.figures.windows import Window
from otel_train._internal.core.health.anomalies import Anomaly, NonFinite, OutOfMemory
from otel_train._internal.core.intervals import AnyInterval
from otel_train._internal.core.learning.layers import Layers
from otel_train._internal.core.learning.ledger import Mistake
from otel_train._internal.core.speed.watch import Cause, News
from otel_train._internal.core.stalls.peer_waits import Collective
from otel_train._internal.core.stalls.watchdog import Standstill
from otel_train._internal.hardware.host import HostMonitor
from otel_train._internal.host.endings import Ending
from otel_train._internal.schema import catalog
from otel_train._internal.sinks.points import known
from otel_train._internal.util.wording import duration

_HOST_MEMORY = (catalog.PROCESS_MEMORY, catalog.HOST_MEMORY_AVAILABLE, catalog.HOST_MEMORY_LIMIT)


class Event(NamedTuple):
    name: str
    at: float
    step_number: int
    severity: str = "INFO"
    text: str = ""
    attributes: Mapping[str, Attribute] = {}


class Digests(NamedTuple):
    """Not keyed yet, so no sink may write them as they are."""

    weights: bytes | None
    is_sharded: bool
    inputs: Mapping[int, bytes]
    among_ranks: str | None  # but for this


class RunEnd(NamedTuple):
    ending: Ending
    process_exits: bool


class Update(NamedTuple):
    """What is new in a run. A sink takes the parts in this order."""

    at: float
    events: Sequence[Event] = ()
    intervals: Sequence[AnyInterval] = ()  # finished ones
    figures: Figures | None = None
    anomalies: Sequence[Anomaly] = ()
    announced: Sequence[Anomaly] = ()  # those of the anomalies that are within the rate limit
    urgent: bool = False  # an alert may depend on it, so flush now instead of at the next periodic export
    end: RunEnd | None = None  # in the last update, which has figures
    windows: Sequence[Window] = ()
    replicas: Sequence[Replica] = ()
    curves: Mapping[str, Sequence[Point]] = {}  # their new points
    withdrawn: bool = False  # a slow start is over, and its sinks get no more. With figures, these are their last
    is_due: bool = False  # it comes by the clock, and the next may be seconds away
    durations: Sequence[float] = ()  # of the steady steps, which are not among the intervals
    layers: Sequence[Layers] = ()
    digests: Digests | None = None  # those that are new
    speed: News | None = None


class Sink(Protocol):
    @property
    def name(self) -> str:
        """For the warning that it has failed."""

    def write(self, update: Update) -> None:
        """Called by one thread at a time, in order, and never under the core's lock. One that raises is dropped."""


class GoodCheckpoints:
    """Comes before the sinks that report a non-finite value. At the end it looks on the disk again, for the summary."""

    name = "finding the last good checkpoint"

    def write(self, update: Update) -> None:
        at_end = update.figures.health.first_anomalies if update.end and update.figures else ()
        for anomaly in *update.announced, *at_end:
            if isinstance(anomaly, NonFinite):
                anomaly.look_for_last_good()


def peer_wait_event(still: Standstill, waited: float, now: float, rank: int) -> Event:
    collective = still.peers.collective or Collective()
    where = "before its first step" if still.phase == "startup" else f"at step {still.step_number:,}"
    where = "after its loop" if still.left_loop else where
    text = f"rank {rank} has been waiting for other ranks for {duration(waited)}, in {collective}, {where}"
    attributes = {
        catalog.PHASE_NAME: still.phase,
        catalog.COLLECTIVE_NAME: collective.name,
        catalog.COLLECTIVE_SEQUENCE: collective.sequence,
        catalog.CURRENT_PEER_WAIT.name: waited,
    }
    return Event(catalog.PEER_WAIT_EVENT, now, still.step_number, "INFO", text, known(attributes))


def mistake_event(mistake: Mistake, now: float, rank: int) -> Event:
    cause, near = mistake.cause, f" See {mistake.location}." * bool(mistake.location)
    text = f"{cause.kind} on rank {rank}: {mistake.evidence}. {cause.advice}{near}"
    attributes = {catalog.MISTAKE_KIND: cause.kind, catalog.MISTAKE_LOCATION: mistake.location}
    return Event(catalog.MISTAKE_EVENT, now, mistake.step, "WARN", text, known(attributes))


def speed_event(cause: Cause, start_step: int, now: float, rank: int) -> Event:
    step = start_step + cause.steps
    return Event(cause.event, now, step, "WARN", f"{cause.text}, at step {step:,} on rank {rank}")


def event_of(anomaly: Anomaly, rank: int) -> Event:
    attributes = anomaly.attributes()
    if isinstance(anomaly, OutOfMemory):  # the core reads no hardware
        host = HostMonitor().read(*_HOST_MEMORY)
        attributes |= {metric.name: host.get(metric) for metric in _HOST_MEMORY}
    text = anomaly.describe(rank)
    return Event(anomaly.event, anomaly.at, anomaly.step_number, anomaly.severity, text, known(attributes))
