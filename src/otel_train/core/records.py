"""What the core hands to the sinks: the intervals of a run."""

from __future__ import annotations

from typing import TypeAlias

from otel_train.core.facts import UNCOUNTABLE
from otel_train.core.later import Reading, add


class Interval:
    # Defaults live on the class, so that making a step costs one allocation.
    start = 0.0
    end = 0.0
    parent: Interval | None = None
    error: str | None = None
    sent = False  # nothing that ends later can be put under it


class Epoch(Interval):
    number = 0
    steps = 0
    loss_sum = 0.0
    losses = 0

    def __init__(self, start: float) -> None:
        self.start = start
        self.scalars: dict[str, float] = {}


class Pause(Interval):
    """Time away from the steps."""

    phase: str
    step_number = 0
    background = False  # not on the training thread, so it holds nothing up


class Evaluation(Pause):
    phase = "evaluation"

    def __init__(self, start: float) -> None:
        self.start = self.end = start


class Checkpoint(Pause):
    phase = "checkpoint"
    size: int | None = None
    blocked_until: float | None = None  # an asynchronous save gives the thread back before its end

    def __init__(self, start: float, operation: str, path: str | None) -> None:
        self.start = start
        self.operation = operation
        self.path = path


class Step(Interval):
    """The work since the last step's end. Its readings are plain numbers by the time a sink gets it."""

    number = 0
    duration = 0.0
    slow = False
    nonfinite = False

    began: float | None = None  # its first activity
    data = 0.0
    forward = 0.0
    backward = 0.0
    optimizer = 0.0
    waited = 0.0  # the API's own timing of the wait for data
    micro_steps = 0
    updated = False
    fetched = False

    loss: Reading | None = None
    reported_loss: Reading | None = None
    loss_source = "backward"
    samples: Reading | None = None
    batch_samples: Reading | None = None
    input_rows: Reading | None = None
    tokens: Reading | None = None
    declared_tokens: Reading | None = None

    lead_model: int | None = None
    flops: Reading | None = None
    graph_operations = 0  # that the counted calls should have left in the graph
    found_operations: int | None = None  # that were found there

    def absorb(self, later: Step) -> None:
        """Take in another optimizer's share of the same pass of the loop."""
        self.end = later.end
        self.data += later.data
        self.forward += later.forward
        self.backward += later.backward
        self.optimizer += later.optimizer
        self.micro_steps += later.micro_steps
        self.loss = add(self.loss, later.loss)
        self.flops = add(self.flops, later.flops)
        self.batch_samples = add(self.batch_samples, later.batch_samples)
        self.graph_operations += later.graph_operations
        if later.reported_loss is not None:
            self.reported_loss, self.loss_source = later.reported_loss, later.loss_source
        if later.micro_steps:
            self.found_operations = add_found(self.found_operations, later.found_operations)


def add_found(so_far: int | None, found: int | None) -> int | None:
    if UNCOUNTABLE in (so_far, found):
        return UNCOUNTABLE
    return None if so_far is None or found is None else so_far + found


Record: TypeAlias = Step | Epoch | Evaluation | Checkpoint
