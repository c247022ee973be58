"""The things that `Emitter`'s methods describe: models, optimizers, loaders, trainers and devices."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from otel_train._internal.core.pending import Pending, Value

Attribute: TypeAlias = str | bool | int | float

# Outcomes of an explicit step, beside None for success and an exception's class name.
ABANDONED = "<abandoned>"  # its loop was left, perhaps before the work and perhaps after
DROPPED = "<dropped>"  # it never ended

PEER_WAIT = "peer_wait"  # among the phases of `DeviceTimes`: the end of a backward pass, where DDP waits

MAX_HYPERPARAMETERS = 100  # past 128 attributes the SDK drops the oldest, which name the run
UNCOUNTABLE = -1  # for `Emitter.backward`: the graph holds work that the FLOP count cannot see
OPENING_BATCHES = 16  # of a pass, whose indices are kept to its end
_NUMPY_INTEGER = re.compile(r"<class 'numpy\.u?int\d+'>")


@dataclass(frozen=True)
class Devices:
    """The devices that hold a model."""

    name: str | None
    accelerated: bool = False
    count: int = 1
    uuids: tuple[str, ...] | None = ()  # None where the framework doesn't tell


class Memory(NamedTuple):
    """Bytes, by the framework's allocator."""

    allocated: int
    reserved: int
    peak: int | None
    capacity: int | None = None  # of the devices


class MemoryParts(NamedTuple):
    """Bytes, on the kind of device that has the weights."""

    weights: int | None
    gradients: int | None
    optimizer_state: int | None
    on_host: bool
    batch_shapes: Sequence[tuple[int, ...]] = ()

    def by_name(self) -> dict[str, int | None]:
        return dict(zip(self._fields[:3], self[:3], strict=True))


class WaitedIn(NamedTuple):
    collective: str | None = None
    group: str | None = None  # its ranks, in words


class Parameter(NamedTuple):
    size: int
    trainable: int | None


class Share(NamedTuple):
    """One of the ranks that work on the same batch."""

    place: int
    ranks: int
    stride: int = 1  # between their global ranks


class Stages(NamedTuple):
    """The stages of a pipeline that this rank runs."""

    share: Share
    has_first: bool
    has_last: bool
    micro_batches: int | None = None  # in a step, times this rank's stages. None: each has a backward pass of its own


class Role(NamedTuple):
    """A rank's coordinates in the mesh. None where the model is not split in that way."""

    data: int
    pipeline: Share | None
    context: Share | None
    tensor: Share | None


class Amounts(NamedTuple):
    """Of one step, by a trainer's own count."""

    samples: Value | None = None
    tokens: Value | None = None
    flops: float | None = None


class Replica(NamedTuple):
    """A look at one copy of a model that all the ranks of a group should train together."""

    updates: int  # before it
    group: int  # the lowest of those ranks
    collectives: int  # that this rank has begun so far
    sums: list[Value | None]  # of a few of its weights


class WorkKey(NamedTuple):
    """Equal, on any rank, for work that costs the same and waits for no other rank."""

    kind: str  # layer, graph or optimizer
    shapes: str  # a digest


class GpuFault(NamedTuple):
    uuid: str
    kind: str  # of `catalog.GPU_FAULTS`
    detail: str | None = None  # the Xid, or the reason for throttling
    lasted: float | None = None  # the throttling, so far


class DeviceTimes(Pending):
    """Its value is the seconds since the one before, on the device's clock."""

    lag = 0.0  # how far the device was behind the host
    phases: dict[str, float] | None = None
    fixed_work: tuple[tuple[WorkKey, float], ...] = ()  # the seconds of each piece that the host did not hold up
    with_collectives: Collection[str] | None = None  # those of `phases` that may hold a wait for other ranks


@dataclass(eq=False)
class LoopCounter:
    """A progress bar, a learning-rate schedule or a loop variable, whose total may tell how long the run is."""

    source: str
    total: float | None
    began: float = 0.0
    iterating: bool = False  # it wraps a `for` loop
    over_loader: bool = False


@dataclass(eq=False)
class Call:
    """One way of calling a model: the same object serves every call with these shapes and modes."""

    model: int
    grad: bool
    train_mode: bool
    optimized: bool = True  # an optimizer holds some of its parameters
    rows: int | None = None
    length: int | None = None  # tokens in a row
    sizes: frozenset[int] = frozenset()  # those of its inputs that could be the batch's
    chained: bool = False  # an input needs a gradient, as a recurrent cell's state does
    micro_batch: bool = False  # of a pipeline
    flops: Value | None = None  # with the backward pass that it will cause
    forward_flops: float = 0.0
    why_no_flops: str | None = None
    graph_operations: int = 0  # stretches of the autograd graph that a backward pass should reach
    compute_type: str | None = None
    parameters: Mapping[int, Parameter] | None = None  # by a key that is the same in any model
    share: Share | None = None
    heeds_mode: bool | None = None  # in eval mode, whether that has switched all its dropout and batch norm off
    devices: Devices | None = None


@dataclass(eq=False)
class Optimizer:
    framework: str
    created: float = 0.0
    devices: Devices | None = None
    hyperparameters: Mapping[str, Attribute] = field(default_factory=dict)
    loss_source: str = "backward"
    parameters: Mapping[int, Parameter] = field(default_factory=dict)  # the trainable ones, by the keys of `Call`'s
    by_hand: bool = False  # it stands for the script's own changes to the weights
    location: str | None = None  # the script's line that makes its updates


class Trainer(NamedTuple):
    framework: str
    run_name: str | None = None
    hyperparameters: Mapping[str, Attribute] = {}
    parameters: Parameter | None = None


class Length(NamedTuple):
    """An option or a setting of the script's that may say how long it trains."""

    name: str
    unit: Literal["epochs", "steps", "iterations"]  # an iteration may be a step or a micro-batch
    total: int
    holds: Callable[[], bool] = lambda: True  # a variable that has changed since is a counter, and no setting


class Script(NamedTuple):
    """What it was asked to do."""

    options: Mapping[str, Attribute] = {}
    lengths: tuple[Length, ...] = ()
    resumes: bool = False
    cuts_epochs: bool = False  # an epoch may be shorter than its loader


class FitPlan(NamedTuple):
    """A trainer's remaining work. None for what is unknown or unlimited."""

    steps: int | None = None
    epochs: int | None = None  # with the one that begins here
    epoch_steps: int | None = None
    deadline: float | None = None


class Order:
    """The indices that a pass has drawn, which may be well ahead of its batches. The loader's hook adds them."""

    def __init__(self, key: Hashable, location: str | None, remembered: int) -> None:
        self.key = key  # equal for the passes that one line makes over one dataset
        self.location = location
        self.is_shuffled = self.rows_follow_indices = False
        self.reads_ahead = 0  # batches, by a library around the loader
        self.workers_to_compare = self.repeating_workers = 0
        self.first: list[object] = []
        self.latest: deque[tuple[int, object]] = deque(maxlen=remembered)  # each with its place in the pass

    def is_opening(self, fetches: int) -> bool:
        return fetches < max(OPENING_BATCHES, 2 * self.workers_to_compare)

    def first_indices(self) -> list[list[int]]:
        return [_whole_numbers(each) or [] for each in self.first[:]]

    def indices_of(self, place: int) -> list[int] | None:
        return next((_whole_numbers(drawn) for at, drawn in self.latest.copy() if at == place), None)


def _whole_numbers(drawn: object) -> list[int] | None:
    """A sampler may give any keys, and those may be the data itself."""
    items: Iterable[Any] = drawn if isinstance(drawn, list | tuple) else [drawn]
    are_whole = all(type(each) is int or _NUMPY_INTEGER.fullmatch(str(type(each))) for each in items)
    return list(map(int, items)) if are_whole else None


class Pass:
    """One iteration over a data loader. An adapter makes it; the core keeps its state in it."""

    def __init__(self, loader: int, start: float, length: int | None = None) -> None:
        self.loader = loader
        self.length = length  # in batches
        self.fetches = 0
        self.start = start
        self.end: float | None = None
        self.exhausted = False
        self.training: bool | None = None  # None until its batches show what they are for
        self.learning = False  # a model was called on it as in training
        self.ahead = False  # each batch is fetched before the one before it is used, as under Accelerate
        self.joined = 0  # further batches that the latest backward pass was taken to have used
        self.reads_ahead = False  # so that was wrong
        self.waited = 0.0
        self.fetched_at = start
        self.since: float | None = start  # start of its activity that is not counted in a phase yet
        self.batches: deque[int | None] = deque(maxlen=1024)
        self.order: Order | None = None
        self.first_waiting = 0  # batches, at its first backward pass
        self.deferred: list[Callable[[], None]] = []

    def follows(self, other: Pass) -> bool:
        """Whether this starts the other's loader afresh, rather than running beside it."""
        return self.loader == other.loader and self.start >= other.fetched_at
