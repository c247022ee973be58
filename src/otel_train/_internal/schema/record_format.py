"""The lines of a run record, as docs/record.md describes them. Times are seconds since the run began.

Later releases must read old records: a field may be added with a default, and any other change needs a new version.
"""

from __future__ import annotations

from collections import namedtuple
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct, defstruct

from otel_train._internal.schema import phases
from otel_train._internal.schema.stamps import FileStamp

FORMAT = "otel-train record"
VERSION = 1
MAX_LINE_BYTES = 2**20
FILES = "rank-*.jsonl"
STARTING_SUFFIX = ".starting.jsonl"  # the record of a slow start, which the run's own replaces at the first step
CRASH_SUFFIX = ".crash"  # a file beside the record, for the Python stacks at a fatal signal
HUNG_SUFFIX = ".hung"  # a file beside the record, which tells its rank to exit since the job has hung
CUT_SUFFIX = ".cut"  # an empty file beside the record: the rank went on, and could not write all its lines
SAVES_SUFFIX = ".saves"  # a file beside the record, with the latest saves that the record had no room for

# The bounds keep a damaged number out of the arithmetic.
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Moment: TypeAlias = Annotated[float, Meta(ge=0, le=8e9)]  # seconds since 1970
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e40)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=2**53)]  # a count that may be fractional, where ranks share a batch
Whole: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Attributes: TypeAlias = dict[str, str | bool | Whole | float | None]  # JSON has no NaN, so that is null
Point: TypeAlias = tuple[str, Whole | float | None, Attributes]  # a metric's name, its value, its own attributes
# A rise of the loss is `sudden` while it is too young to judge, and `passing` while it looks set to come back.
RiseKind: TypeAlias = Literal["diverged", "sudden", "passing"]
CurvePoint: TypeAlias = tuple[Count, Seconds, float | None]  # step number, time, value


class Header(Struct, kw_only=True, omit_defaults=True):
    format: str
    version: int
    written_by: str
    run_id: str
    name: str
    rank: Count
    world_size: Count
    started: Moment
    host: str
    process: tuple[str, Annotated[int, Meta(ge=0, lt=2**31)], float] | None = None
    job: str | None = None
    restarts: Count | None = None
    launch: str | None = None
    group: str | None = None  # tells apart jobs that were given one id
    begun_again: Seconds | None = None  # when the file was started again, after someone deleted it
    host_ranks: tuple[Count, Count] | None = None  # the first and the last that its launcher runs on this machine


class OrderToEnd(Struct):
    """What a file with `HUNG_SUFFIX` holds."""

    reason: str
    exit_at: Moment  # the same for all ranks, or the first to go would make the others fail with another code


class _FixedColumns(NamedTuple):
    """The columns that every version 1 progress line has. Their order can't change."""

    time: Seconds
    step: Count
    steps: Count
    step_seconds: Seconds  # without stalls
    samples: Count | None
    tokens: Count | None
    flops: Amount | None
    loss: float | None
    idle: Seconds
    remaining: Seconds | None
    saved_step: Count | None
    startup: Seconds
    data: Seconds
    forward: Seconds
    backward: Seconds
    optimizer: Seconds
    evaluation: Seconds
    checkpoint: Seconds
    stalled: Seconds
    other: Seconds


# Phases that are newer than the format follow the fixed columns, in the order of their table, and are 0 in an older
# record. So in that table, a new phase must come after any other such phase that has been released.
_ADDED_PHASES = [phase for phase in phases.NAMES if phase not in _FixedColumns._fields]

# A progress line: the run's totals so far, so that losing a line loses no total. It is a JSON array, to save space.
if TYPE_CHECKING:
    Progress: TypeAlias = _FixedColumns
else:
    Progress = namedtuple("Progress", [*_FixedColumns._fields, *_ADDED_PHASES], defaults=[0] * len(_ADDED_PHASES))
    Progress.__annotations__ = _FixedColumns.__annotations__ | dict.fromkeys(_ADDED_PHASES, Seconds)

PHASE_COLUMNS = tuple(column for column in Progress._fields if column in phases.NAMES)  # the end of a progress line


class _Line(Struct, tag=str.lower, omit_defaults=True, gc=False):
    pass


class Rates(Struct, omit_defaults=True):
    steps: Amount | None = None
    samples: Amount | None = None
    tokens: Amount | None = None
    flops: Amount | None = None
    generated_tokens: Amount | None = None


class Percentiles(Struct):
    p50: Seconds
    p90: Seconds
    p99: Seconds
    max: Seconds


class Gpu(Struct):
    id: str
    name: str | None
    points: list[Point]


class Histogram(Struct):
    name: str
    attributes: Attributes
    bounds: list[float]
    counts: list[Count]
    sum: Amount


class Extremes(Struct, array_like=True, gc=False):
    last: CurvePoint
    lowest: CurvePoint | None
    highest: CurvePoint | None
    points: Count  # before the thinning


class Rise(Struct):
    """The loss has left its course."""

    step: Count
    usual: float  # its size until then
    kind: RiseKind


class Mistake(Struct, omit_defaults=True):
    kind: str
    step: Count
    headline: str
    evidence: str
    advice: str
    location: str | None = None


class Restored(Struct, omit_defaults=True):
    """What the run's first update had from a checkpoint."""

    anything: bool = False  # other than weights, so that the run is a resume and no fine-tuning
    lacks_state: bool = False  # an optimizer that keeps state began with none
    weights: bool | None = None  # whether they were those of a file that the script had read
    file_has_optimizer: bool = False
    loaded_rate: float | None = None
    schedule_rate: float | None = None  # the first of a schedule that began at its start
    location: str | None = None


class Interval(_Line):
    start: Seconds
    end: Seconds
    parent: Seconds | None = None  # the start of the interval around it
    error: str | None = None


# Gives a step one field of seconds for each phase inside it, such as `forward`.
if TYPE_CHECKING:
    _WithPhases = Interval
else:
    _WithPhases = defstruct("_WithPhases", [(phase, Seconds, 0.0) for phase in phases.IN_STEP], bases=(Interval,))


class Step(_WithPhases):
    number: Count = 0
    count: Annotated[int, Meta(ge=1, le=2**62)] = 1
    duration: Seconds = 0.0
    loss: float | None = None
    nonfinite: bool = False
    samples: Share | None = None
    tokens: Share | None = None
    micro_steps: Count = 0
    stalled: Seconds = 0.0
    profile: str | None = None
    peer_wait: Seconds | None = None


class Stage(Interval):
    name: str = ""


class Epoch(Interval):
    number: Count = 0
    steps: Count = 0
    loss_sum: float | None = None
    losses: Count = 0
    scalars: dict[str, float | None] = {}


class Evaluation(Interval):
    step_number: Count = 0


class Checkpoint(Interval):
    step_number: Count = 0
    operation: str = "save"
    path: str | None = None
    size: Count | None = None
    stamp: FileStamp | None = None
    finite: bool | None = None
    holds_weights: bool | None = None
    in_a_rise: bool = False


class BestSave(Struct):
    value: float
    files: list[Checkpoint]


class MemoryParts(Struct):
    """Bytes, on the kind of device that has the weights."""

    weights: Count | None
    gradients: Count | None
    optimizer_state: Count | None
    on_host: bool


class Reading(_Line):
    """The run's metrics at one moment, other than those in a progress line."""

    time: Seconds
    started: Moment  # by the wall clock now, which may have jumped since the header's
    info: Attributes
    devices: Count
    throughput: Rates
    points: list[Point]
    histograms: list[Histogram] = []
    gpus: list[Gpu] = []
    step_time: Percentiles | None = None
    peak_flops: Amount | None = None
    price_per_hour: Amount | None = None
    inert_steps: dict[str, Count] | None = None  # whose update could change nothing, by the reason
    point_to_point: bool = False
    accelerated: bool = False
    wait_free: list[str] = []  # on a GPU, the phases in which no timed step has had a collective
    extremes: dict[str, Extremes] | None = None  # by curve; None in a record that has no curves
    judges_loss: bool = False  # so no `rise` means that there is none
    rise: Rise | None = None
    best_saves: dict[str, BestSave] = {}  # by validation score, where the record may lack their lines or their values
    mistakes: list[Mistake] = []  # that stand
    checked: list[str] | None = None  # the kinds of mistake that could have been seen
    skipped_checks: list[str] = []
    restored: Restored | None = None
    epoch_steps: Count | None = None
    recompilations: dict[str, Count] | None = None  # by reason. None where compilation would not be seen
    peer_waits: list[tuple[str | None, str | None, Seconds]] = []  # by collective and group
    memory_parts: MemoryParts | None = None
    micro_batches: Annotated[int, Meta(ge=1, le=2**62)] | None = None  # of a pipeline's step
    device_memory: Count | None = None  # the size of the rank's devices
    has_means: bool = False  # so a validation score with no curve of means was not logged for each batch


class Event(_Line):
    time: Seconds
    name: str
    step: Count
    severity: str = "INFO"
    text: str = ""
    attributes: Attributes = {}


class Repeats(_Line):
    """The steps of anomalies of one kind that came too often for an event each."""

    time: Seconds
    name: str
    steps: list[Count]


class Window(_Line):
    """Sums over a few steps. Every rank's windows end at the same steps."""

    until: Count  # the run's step count
    steps: Count
    seconds: Seconds
    work: list[Seconds]  # in each of `phases.IN_STEP`, less the waits for peers
    peer_wait: Seconds | None = None
    cpu_wait: Seconds | None = None
    gc: Seconds | None = None
    timed_steps: Count | None = None  # on a GPU: those whose phases were timed. The others' are estimated from them
    jitter: Seconds | None = None  # by how much forward and backward have differed from one timed step to the next
    gpu_work: dict[str, Seconds] | None = None  # the median time of each piece of fixed work, by its kind and shapes


class Sampled(_Line):
    """Where the training thread was, in the steps since the line before."""

    until: Count  # the run's step count
    seconds: Seconds
    places: list[tuple[str, Count, str, str, Seconds]]  # file, line, function, phase. No file: it could not be placed


class Work(_Line):
    """Single steps, which are the same on every rank."""

    steps: list[tuple[Count, Seconds | None, Share | None]]  # the count, its time less its waits, its tokens or samples


class Usage(_Line):
    """Bytes of memory. 0 where unknown."""

    steps: Count
    process: Count = 0
    mapped: Count = 0
    loader: Count = 0
    device: Count = 0


class Group(Struct, array_like=True, gc=False):
    """How far the rank has got in a process group."""

    name: str
    issued: Count
    calls: dict[Count, str] = {}  # a few of its collectives, by their numbers


class Standstill(_Line):
    """What the rank has been doing, with no progress, from `since` until the next such line."""

    since: Seconds
    step: Count = 0
    phase: str | None = None  # None: it is making progress again
    threshold: Seconds = 0.0
    waiting: bool | None = None  # for its peers; None where that would not be seen
    collective: str | None = None  # that it waits in, or else has last finished
    group: str | None = None
    sequence: Count | None = None
    left_loop: bool = False
    excused: bool = False  # it is doing something that may take long, such as saving
    location: str | None = None
    activity: str | None = None  # by `core/stalls/activity.py`. A line that changes only this keeps the `since`
    groups: list[Group] = []
    runs_ahead: bool = False  # its collectives are only queued, as on a GPU
    syncing: bool = False  # it was in a call that waits for its device
    error: str | None = None  # the class of an exception that it carried into its wait, raised at `location`
    overdue: bool | None = None  # it has lasted long enough for a page
    neighbour_gone: bool | None = None  # whether a process that was launched beside it has ended


class Replica(_Line):
    """A look at weights that the ranks of a group should share."""

    updates: Count
    step: Count
    group: Count
    collectives: Count
    sums: list[float | None]


class Layers(_Line):
    """The norms of each block at one step."""

    step: Count
    updates: Count
    names: list[str]
    norms: list[Amount | None]  # three for each name: of the gradient, the weights and the update
    sharded: bool = False  # then the model's norm is the root of the mean of the ranks' squares
    near_trouble: bool = False


class Fingerprints(_Line):
    """Keyed digests, by which runs and ranks are compared. Each line adds to those before."""

    key: str | None = None  # `weights` and `inputs` can be compared only where this is equal
    weights: str | None = None
    sharded: bool = False
    inputs: dict[Count, str] = {}  # by the steps since the run began
    among_ranks: str | None = None  # equal on data-parallel ranks whose first batches are


class Hyperparameters(_Line):
    values: Attributes
    fingerprints: dict[str, str] = {}  # of withheld values: `key:digest`, comparable only under one key


class Curves(_Line):
    """Further points of each curve."""

    points: dict[str, list[CurvePoint]]


class Code(_Line):
    commit: str | None = None
    dirty: bool | None = None
    versions: dict[str, str] = {}


class End(_Line):
    time: Seconds
    state: str
    error: str | None = None
    exit_code: Whole | None = None
    stop_reason: str | None = None
    by_peer: bool | None = None  # for a failure: whether its error only says that another rank is gone or late
    phase: str | None = None
    location: str | None = None
    in_loop: bool = False  # `sys.exit` was called from inside the training loop
    left_loop: bool = False  # a signal came after the script had gone on from that loop
    timed_out: bool = False  # it was stopped at the scheduler's time limit
    groups: list[Group] = []  # where it failed for a peer
    loader_worker: str | None = None  # what became of a loader's worker, where that ended the run


Span: TypeAlias = Step | Stage | Epoch | Evaluation | Checkpoint
Line: TypeAlias = (
    Progress | Reading | Span | Event | Repeats | Window | Standstill | Replica | Hyperparameters | Curves | Code | End
    | Layers | Fingerprints | Sampled | Work | Usage
)  # fmt: skip


def report_interval(elapsed: float) -> float:
    """The seconds between two reports of a run that is moving. With a tick's delay, a kill loses under five."""
    return min(elapsed / 10, 3.75)
