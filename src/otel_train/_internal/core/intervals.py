"""The timed parts of a run, which become spans: steps, epochs, stages, evaluations and checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

from otel_train._internal.core.facts import UNCOUNTABLE, Amounts, DeviceTimes
from otel_train._internal.core.learning.notes import Batch, Note
from otel_train._internal.core.pending import Value, add, replace_unless_nonfinite
from otel_train._internal.schema import phases
from otel_train._internal.schema.stamps import FileStamp

_NO_AMOUNTS = Amounts()


@dataclass(eq=False, slots=True)
class Interval:
    start: float = 0.0
    end: float = 0.0
    parent: Interval | None = None
    error: str | None = None
    sent: bool = False  # its span has ended, so it can get no more children


@dataclass(eq=False, slots=True)
class Stage(Interval):
    name: str = ""


@dataclass(eq=False, slots=True)
class Epoch(Interval):
    number: int = 0
    steps: int = 0
    loss_sum: float = 0.0
    losses: int = 0
    scalars: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Pause(Interval):
    """An evaluation or a checkpoint: time that is left out of the step's duration."""

    phase: ClassVar[str]
    step_number: int = 0
    background: bool = False  # not on the training thread, so it holds nothing up


@dataclass(eq=False, slots=True)
class Evaluation(Pause):
    phase: ClassVar[str] = "evaluation"


@dataclass(eq=False, slots=True)
class Checkpoint(Pause):
    phase: ClassVar[str] = "checkpoint"
    operation: str = "save"
    path: str | None = None
    size: int | None = None
    stamp: FileStamp | None = None
    finite: bool | None = None  # whether the weights were, where they have been looked at
    holds_weights: bool | None = None  # False for a file of other data, such as a list of losses
    in_a_rise: bool = False  # the loss had blown up when it was saved
    blocked_until: float | None = None  # an asynchronous save gives the thread back before its end
    gathers: bool = False  # it stores what the saves since the last step have written


@dataclass(eq=False, slots=True)
class Step(Interval):
    """The work since the previous step's end. Its values are plain numbers by the time a sink gets it."""

    number: int = 0
    count: int = 1  # steps that were run as one; the number is the last one's
    duration: float = 0.0
    slow: bool = False
    nonfinite: bool = False
    spike: bool = False
    profile: str | None = None  # the path of the trace that it is in

    began: float | None = None  # its first activity
    seconds: dict[str, float] = field(default_factory=dict.fromkeys(phases.IN_STEP, 0.0).copy)  # by phase
    stalled: float = 0.0
    peer_waits: dict[str, float] | None = None  # by phase, which they overlap. None where they are not timed
    waited: float = 0.0  # the API's own timing of the wait for data
    micro_steps: int = 0
    updated: bool = False
    inert: str | None = None  # why its update could change nothing
    fetched: bool = False
    after_pause: bool = False
    rollout_in_doubt: bool = False  # it may have been an evaluation
    ended_at_a_cut: bool = False  # its latest backward pass, at a tensor that was detached from a model's output
    has_whole_loss: bool = False  # from its first backward pass. The others carry that one's gradient into the model
    device_times: tuple[DeviceTimes, ...] = ()
    notes: tuple[Note, ...] = ()
    batches: tuple[Batch | None, ...] = ()  # None for one whose place in its pass is in doubt

    loss: Value | None = None
    reported_loss: Value | None = None
    loss_source: str = "backward"
    sums_losses: bool = False  # those of several optimizers, as in a GAN
    own_losses: tuple[tuple[int, Value], ...] = ()  # by the optimizer's index, where the script has several
    loss_weight: float = 0.0  # the share of a whole accumulation that its micro-batches make, where a library divides
    learning_rate: Value | None = None  # of its first update's first group
    gradient_norm: Value | None = None
    skipped: Value | None = None  # updates that a gradient scaler left out
    samples: Value | None = None
    batch_samples: Value | None = None
    input_rows: Value | None = None
    batch_was_cut: bool = False  # the model was given fewer rows than a loader's batch had
    tokens: Value | None = None
    declared_tokens: Value | None = None
    generated_tokens: Value | None = None
    by_trainer: Amounts = _NO_AMOUNTS

    lead_model: int | None = None
    flops: Value | None = None
    graph_operations: int = 0  # that the counted calls should have left in the graph
    found_operations: int | None = None  # that were found there

    @property
    def peer_wait(self) -> float | None:
        return None if self.peer_waits is None else sum(self.peer_waits.values())

    @property
    def shows_work(self) -> bool:
        return self.updated or self.reported_loss is not None

    def absorb(self, later: Step) -> None:
        """Merge in another optimizer's update from the same iteration of the loop."""
        self.end = later.end
        for phase, seconds in later.seconds.items():
            self.seconds[phase] += seconds
        self.sums_losses = self.sums_losses or bool(self.micro_steps and later.micro_steps)
        self.micro_steps += later.micro_steps
        self.loss = add(self.loss, later.loss)
        self.own_losses += later.own_losses
        self.nonfinite = self.nonfinite or later.nonfinite
        self.skipped = add(self.skipped, later.skipped)
        self.flops = add(self.flops, later.flops)
        self.batch_samples = add(self.batch_samples, later.batch_samples)
        self.generated_tokens = add(self.generated_tokens, later.generated_tokens)
        self.graph_operations += later.graph_operations
        if later.reported_loss is not None:
            self.reported_loss = replace_unless_nonfinite(self.reported_loss, later.reported_loss)
            self.loss_source = later.loss_source
        self.device_times += later.device_times
        self.notes, self.batches = self.notes + later.notes, self.batches + later.batches
        self.found_operations = add_found(self.found_operations, later.found_operations)


class Block(NamedTuple):
    """Steady steps, as columns with one entry for each step. `steps/steady.py` says which steps are steady."""

    ends: Sequence[float]
    durations: list[float]
    seconds: dict[str, list[float]]  # by phase
    peer_waits: dict[str, list[float]] | None
    losses: list[float]
    tokens: Sequence[float]  # empty where the steps have none, as are the next two
    learning_rates: Sequence[float]
    gradient_norms: Sequence[float]


def did_its_work(abandoned: Step, previous: Step | None, long_enough: bool) -> bool:
    """Whether the loop's `break` came after the work of its last step, or before."""
    return abandoned.shows_work or (previous is not None and not previous.shows_work and long_enough)


def add_found(so_far: int | None, found: int | None) -> int | None:
    if UNCOUNTABLE in (so_far, found):
        return UNCOUNTABLE
    return found if so_far is None else so_far + (found or 0)


Scope: TypeAlias = Stage | Epoch | Evaluation | Checkpoint  # what a script or a trainer can open and close
AnyInterval: TypeAlias = Step | Scope
