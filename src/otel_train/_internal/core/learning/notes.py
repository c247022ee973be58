"""What a hook can attach to the step under way, with `Emitter.note`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from otel_train._internal.core.facts import Pass
from otel_train._internal.core.pending import Numbers, Value, is_ready, value_of

GRADIENT, WEIGHT, UPDATE = range(3)  # the places in `Squares`
Squares: TypeAlias = list[float | None]  # a block's sums of squares
Batch: TypeAlias = tuple[Pass, int]  # with its place in the pass
Source: TypeAlias = Literal["input", "activation", "gradient", "weight"]


class Norms(NamedTuple):
    """Of some tensors on one device."""

    figure: int
    values: Numbers
    blocks: list[str]  # that of each tensor
    shards: list[int]  # into how many the ranks have cut each
    scale: Value = 1.0  # by which a gradient scaler has multiplied them


@dataclass(eq=False)
class Look:
    """At one update of one optimizer. A shard counts as if all were like it, so the ranks' mean is the model's."""

    optimizer: int
    updates: int  # with this one
    is_extra: bool  # it is off the schedule, since the loss was unusual
    is_sharded: bool
    tensors: dict[str, int]  # that it has in each block, frozen ones too
    in_all: dict[str, int]  # that all optimizers have there
    norms: list[Norms] = field(default_factory=list)
    unknown: set[tuple[str, int]] = field(default_factory=set)  # blocks' figures of which a part can't be read

    def is_ready(self) -> bool:
        return all(each.values.poll() and is_ready(each.scale) for each in self.norms)

    @functools.cached_property
    def squares(self) -> dict[str, Squares]:
        """Only once it is ready."""
        read = {name for each in self.norms for name in each.blocks}.union(name for name, _ in self.unknown)
        found: dict[str, Squares] = {name: [None, None, None] for name in self.tensors if name in read}
        for figure, values, blocks, shards, scale in self.norms:
            if not (factor := value_of(scale)) or values.values is None:
                self.unknown.update((name, figure) for name in blocks)
                continue
            for name, parts, value in zip(blocks, shards, values.values, strict=True):
                found[name][figure] = (found[name][figure] or 0.0) + (norm := value / factor) * norm * parts
        for name, figure in self.unknown:
            found[name][figure] = None
        return found

    @property
    def has_gradients_in_doubt(self) -> bool:
        return bool(self.squares) and any(figure == GRADIENT for _, figure in self.unknown)

    @property
    def has_only_zero_gradients(self) -> bool:
        return {each[GRADIENT] for each in self.squares.values()} - {None} == {0.0} and not self.has_gradients_in_doubt


class Gradient(NamedTuple):
    """One weight's, between two updates of its optimizer."""

    optimizer: int
    name: str
    at_update: Value  # its norm
    before_passes: list[Value]  # its norm before each backward pass, of which none may be 0 if it was never cleared
    location: str | None


class Untrained(NamedTuple):
    """All that seem so, for one optimizer. It holds until that optimizer's next."""

    optimizer: int
    cut_off: list[str]  # modules that were called
    never_called: list[str]
    in_no_optimizer: list[str]
    location: str | None  # where the optimizer was made


class Inputs(NamedTuple):
    """Digests of what a model was called with."""

    digests: list[Value]
    values: int
    replicas: int | None  # the lowest rank of the data-parallel group that the model is wrapped for


class FirstWeights(NamedTuple):
    checksums: list[Numbers]
    is_sharded: bool


@dataclass(eq=False)
class Start:
    """An optimizer at its first update."""

    has_state: bool
    was_loaded: bool
    loaded_rate: float | None  # where it was given an earlier run's
    location: str | None
    follows_a_load: bool  # of any file
    keeps_state: bool = False  # as that update shows
    schedule_goes_on: bool = False
    schedule_rate: float | None = None  # set once a schedule is seen to have started from its beginning
    weights_match: Value | None = None  # 1 if they are those of a file that was loaded, else 0
    file_has_optimizer: bool = False


@dataclass(eq=False)
class Origin:
    """Where the first non-finite value was, for the loss of the coming backward pass."""

    source: Source | None
    module: str | None = None
    operation: str | None = None
    is_after_module: bool = False  # the operator has no weights, and that is the nearest module which has
    rows: list[int] | None = None  # that hold such a value
    all_rows: int | None = None
    batch: Batch | None = None  # the core fills it in


Note: TypeAlias = Look | Gradient | Untrained | Inputs | FirstWeights | Start | Origin


def has_arrived(note: Note) -> bool:
    if isinstance(note, Look):
        return note.is_ready()
    if isinstance(note, Gradient):
        return all(map(is_ready, [note.at_update, *note.before_passes]))
    if isinstance(note, Inputs):
        return all(map(is_ready, note.digests))
    if isinstance(note, FirstWeights):
        return all(map(is_ready, note.checksums))
    return not isinstance(note, Start) or is_ready(note.weights_match)
