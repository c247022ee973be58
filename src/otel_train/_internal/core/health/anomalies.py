"""What can go wrong in a run: one class for each kind, with all that the sinks need to report it.

A detector calls `Anomalies.add`. The event, the line in the record, the summary and any counter follow from the class.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from otel_train._internal.core.facts import Attribute, GpuFault, Memory, MemoryParts
from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.core.learning.origins import NOWHERE, Beginning, joined_samples, rerun_in_words
from otel_train._internal.core.saves.files import last_that_exists
from otel_train._internal.schema import catalog, sources
from otel_train._internal.util.rate_limit import RateLimit
from otel_train._internal.util.wording import counted, duration, size

BURST = 5
PER_SECOND = 1 / 60


@dataclass
class Anomaly:
    event: ClassVar[str]
    noun: ClassVar[str]
    severity: ClassVar[str] = "WARN"
    counter: ClassVar[catalog.Metric | None] = None  # how many there have been
    needs_loss: ClassVar[bool] = False  # with no loss its count is unknown, rather than 0
    detector: ClassVar[str | None] = None  # and so it is once this one has failed

    step_number: int
    at: float

    @property
    def rate_limit_key(self) -> object:
        """Anomalies with the same key share a rate limit. None for no limit."""
        return type(self)

    def attributes(self) -> dict[str, Attribute | None]:
        return {}

    def describe(self, rank: int) -> str:
        """The event's text."""
        return f"{self.noun} {self._where(rank)}"

    def summarize(self, count: int) -> str:
        """The summary's line. Called on the first anomaly of its kind."""
        return f"{counted(count, self.noun)}, the first at step {self.step_number:,}"

    def _where(self, rank: int) -> str:
        return f"at step {self.step_number:,} on rank {rank}"


@dataclass
class NonFinite(Anomaly):
    event, severity, detector = catalog.NONFINITE_EVENT, "ERROR", sources.NONFINITE_CHECK

    value: float
    name: str | None  # of a watched value; None for the loss
    good_saves: Sequence[Checkpoint]  # oldest first
    saves: deque[Checkpoint]  # the run's latest, which go on coming
    rose_at: int | None  # the step at which the loss left its course, on its way here
    last_good: Checkpoint | None = None  # that exists, under its present path
    none_is_left: bool = False
    began: Beginning = NOWHERE
    needs_rerun: bool = False  # its graph was gone by the time that the loss had come from the device

    def look_for_last_good(self) -> None:
        """It reads the disk, so call it outside the core's lock."""
        saves = list(self.saves.copy())
        self.last_good = last_that_exists(self.good_saves, saves)
        self.none_is_left = bool(saves) and self.last_good is None

    @property
    def rate_limit_key(self) -> object:
        return NonFinite, self.name is None  # watched values must not crowd out the loss

    def attributes(self) -> dict[str, Attribute | None]:
        save, began = self.last_good, self.began
        return {
            catalog.NONFINITE_VALUE: str(self.value),
            catalog.SCALAR_NAME: self.name,
            catalog.PATH: save.path if save else None,
            catalog.CHECKPOINT_STEP: save.step_number if save else None,
            catalog.ORIGIN_SOURCE: began.source,
            catalog.ORIGIN_AFTER if began.is_after_module else catalog.ORIGIN_MODULE: began.module,
            catalog.ORIGIN_OPERATION: began.operation,
            catalog.ORIGIN_SAMPLES if began.are_at_fault else catalog.BATCH_SAMPLES: joined_samples(began.samples),
        }

    def describe(self, rank: int) -> str:
        text = f"{self.name or 'the loss'} is {self.value} {self._where(rank)}"
        text += f", after a rise of the loss from step {self.rose_at:,}" if self.rose_at else ""
        if (save := self.last_good) is None:
            text += "; no good checkpoint is left" * self.none_is_left
        else:
            path = f"{save.path}, " if save.path else ""
            text += f"; the last good checkpoint is {path}from step {save.step_number:,}"
        rerun = [rerun_in_words(self.step_number)] * self.needs_rerun
        return "; ".join([text, *self.began.in_words(), *rerun])

    def summarize(self, count: int) -> str:
        good = f"; last good checkpoint {self.last_good.path}" if self.last_good and self.last_good.path else ""
        return f"{self.name or 'loss'} first {self.value} at step {self.step_number:,}{good}"


@dataclass
class Spike(Anomaly):
    event, noun, counter, needs_loss = catalog.SPIKE_EVENT, "loss spike", catalog.LOSS_SPIKES, True
    detector = sources.SPIKE_CHECK

    loss: float
    usual: float
    samples: list[int] | None = None

    def attributes(self) -> dict[str, Attribute | None]:
        samples = joined_samples(self.samples)
        return {catalog.LOSS.name: self.loss, catalog.USUAL_LOSS: self.usual, catalog.BATCH_SAMPLES: samples}

    def describe(self, rank: int) -> str:
        jump = f"the loss jumped from about {self.usual:.4g} to {self.loss:.4g} {self._where(rank)}"
        return "; ".join([jump, *Beginning(samples=self.samples).in_words()])


@dataclass
class Stall(Anomaly):
    event, noun, counter, detector = catalog.STALL_EVENT, "stall", catalog.STALLS, sources.STALL_CHECK

    phase: str
    idle: float
    threshold: float
    stack: str | None  # None if our own thread was stopped too, and saw the stall only afterwards
    may_wait: bool = False  # for other ranks, in a way that can't be seen

    @property
    def rate_limit_key(self) -> object:
        return None  # a stall lasts for seconds, so they cannot flood

    def attributes(self) -> dict[str, Attribute | None]:
        times = {catalog.IDLE_TIME.name: self.idle, catalog.STALL_THRESHOLD.name: self.threshold}
        waits = "maybe" if self.may_wait else None
        return {catalog.PHASE_NAME: self.phase, catalog.STACK: self.stack, catalog.WAITS: waits, **times}

    def describe(self, rank: int) -> str:
        return f"stalled {self._where(rank)}: no progress for {duration(self.idle)} in phase {self.phase}"

    def summarize(self, count: int) -> str:
        return f"{super().summarize(count)} in phase {self.phase}"


@dataclass
class OutOfMemory(Anomaly):
    event, severity = catalog.OUT_OF_MEMORY_EVENT, "ERROR"

    message: str
    memory: Memory | None
    parts: MemoryParts | None = None

    def attributes(self) -> dict[str, Attribute | None]:
        figures = zip(catalog.DEVICE_MEMORY, self.memory or (), strict=False)
        found: dict[str, Attribute | None] = {metric.name: value for metric, value in figures}
        if (parts := self.parts) is not None:
            found |= {catalog.filled(catalog.MEMORY_PART, name): held for name, held in parts.by_name().items()}
            found[catalog.BATCH_SHAPES] = ", ".join(str(list(shape)) for shape in parts.batch_shapes) or None
        return {catalog.MESSAGE: self.message, **found}

    def describe(self, rank: int) -> str:
        return f"out of memory {self._where(rank)}: {self.message}"

    def summarize(self, count: int) -> str:
        return f"out of memory at step {self.step_number:,}"


@dataclass
class MemoryGrowth(Anomaly):
    event, noun, detector = catalog.MEMORY_GROWTH_EVENT, "warning of growing memory", sources.MEMORY_CHECK

    available: int
    limit: int
    growth: int  # of this rank's process and its loader workers together
    in_loader: int

    def attributes(self) -> dict[str, Attribute | None]:
        return {catalog.HOST_MEMORY_AVAILABLE.name: self.available, catalog.HOST_MEMORY_LIMIT.name: self.limit}

    def describe(self, rank: int) -> str:
        where = "its loader workers" if self.in_loader > self.growth / 2 else "the process itself"
        return (
            f"memory is running out {self._where(rank)}: {size(self.available)} of {size(self.limit)} is left, "
            f"and this rank has grown by {size(self.growth)}, mostly in {where}"
        )


@dataclass
class GpuError(Anomaly):
    event, severity = catalog.GPU_FAULT_EVENT, "ERROR"

    fault: GpuFault

    def attributes(self) -> dict[str, Attribute | None]:
        uuid, kind, detail, lasted = self.fault
        named = catalog.XID if kind == "xid" else catalog.THROTTLE_REASON
        return {catalog.HW_ID: uuid, catalog.GPU_FAULT: kind, named: detail, catalog.THROTTLE_DURATION: lasted}

    def describe(self, rank: int) -> str:
        return f"{gpu_fault_in_words(*self.fault[:3])} {self._where(rank)}"

    def summarize(self, count: int) -> str:
        return f"{gpu_fault_in_words(*self.fault[:3])} at step {self.step_number:,}"


@dataclass
class GpuThrottled(GpuError):
    severity = "WARN"


def gpu_fault_in_words(uuid: str, kind: str, detail: str | None) -> str:
    words = {"lost": "fell off the bus", "xid": f"had Xid {detail}", "throttled": f"was throttled ({detail})"}
    return f"{uuid} {words.get(kind, 'had an uncorrected memory error')}"


KINDS: tuple[type[Anomaly], ...] = (NonFinite, Spike, Stall, OutOfMemory, MemoryGrowth, GpuError, GpuThrottled)


class Anomalies:
    """The anomalies that the sinks have yet to get. Events are rate-limited, so a failing run cannot flood them."""

    def __init__(self) -> None:
        self.unsent: list[Anomaly] = []  # within the rate limit
        self.unrecorded: list[Anomaly] = []  # all of them
        self.first: dict[type[Anomaly], Anomaly] = {}
        self.counts: Counter[type[Anomaly]] = Counter()
        self._limits: defaultdict[object, RateLimit] = defaultdict(lambda: RateLimit(BURST, PER_SECOND))

    def add(self, anomaly: Anomaly) -> None:
        self.first.setdefault(type(anomaly), anomaly)
        self.counts[type(anomaly)] += 1
        self.unrecorded.append(anomaly)
        if (key := anomaly.rate_limit_key) is None or self._limits[key].take(anomaly.at):
            self.unsent.append(anomaly)
