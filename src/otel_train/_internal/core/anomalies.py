"""What has gone wrong in a run, as the sinks get it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from otel_train._internal.core.facts import Memory
from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.core.rate_limit import RateLimit

BURST = 5
PER_SECOND = 1 / 60


@dataclass
class NonFinite:
    step_number: int
    at: float
    value: float
    name: str | None  # of a watched value; None for the loss
    last_good: Checkpoint | None


@dataclass
class Spike:
    step_number: int
    at: float
    loss: float
    usual: float


@dataclass
class Stall:
    step_number: int
    at: float
    phase: str
    idle: float
    threshold: float
    stack: str | None  # None for one that could only be seen once it was over


@dataclass
class OutOfMemory:
    step_number: int
    at: float
    message: str
    memory: Memory | None


Anomaly: TypeAlias = NonFinite | Spike | Stall | OutOfMemory


class Anomalies:
    """Those not sent yet. Each kind is rationed, so that a run that keeps going wrong does not flood."""

    def __init__(self) -> None:
        self.unsent: list[Anomaly] = []
        self.unrecorded: list[Anomaly] = []  # with no ration
        self.first: dict[type, Anomaly] = {}
        self._allowances: defaultdict[object, RateLimit] = defaultdict(lambda: RateLimit(BURST, PER_SECOND))

    def add(self, anomaly: Anomaly) -> None:
        self.first.setdefault(type(anomaly), anomaly)
        self.unrecorded.append(anomaly)
        kind = type(anomaly), isinstance(anomaly, NonFinite) and anomaly.name is None
        if isinstance(anomaly, Stall) or self._allowances[kind].take(anomaly.at):
            self.unsent.append(anomaly)
