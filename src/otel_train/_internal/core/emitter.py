"""The contract between hooks and the core: one typed method for each thing that a hook can observe.

A method only queues a tuple, the cheapest thing that the training thread can make. `Run` takes the tuples on the
background thread, and its table of routes names the handler of each method. Times are `time.perf_counter()` values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from otel_train._internal.core import facts
    from otel_train._internal.core.intervals import Checkpoint, Scope
    from otel_train._internal.core.learning.notes import Note
    from otel_train._internal.core.pending import Value

Fact: TypeAlias = tuple[Any, ...]  # a method of `Emitter`, then its arguments


class Emitter:
    __slots__ = ("put",)

    def __init__(self, put: Callable[[Fact], None]) -> None:
        self.put = put

    # What a framework's own functions did.

    def fetch(self, start: float, end: float, data: facts.Pass, samples: int | None) -> None:
        """A data loader gave a batch."""
        self.put((Emitter.fetch, start, end, data, samples))

    def pass_end(self, start: float, end: float, data: facts.Pass, exhausted: bool) -> None:
        """An iteration over a data loader is over. The times are those of its last wait."""
        self.put((Emitter.pass_end, start, end, data, exhausted))

    def fetch_elsewhere(self, data: facts.Pass) -> None:
        """A data loader gave a batch to another thread than the training thread."""
        self.put((Emitter.fetch_elsewhere, data))

    def forward(self, start: float, end: float, call: facts.Call, tokens: Value | None, repeat: bool) -> None:
        """A model was called. `repeat`: on a batch that this step has used already, as an optimizer's closure does."""
        self.put((Emitter.forward, start, end, call, tokens, repeat))

    def call_lasts(self, times: facts.DeviceTimes) -> None:
        """The latest model call returned at once. Its work goes on for the `lag` of these times."""
        self.put((Emitter.call_lasts, times))

    def tokens(self, tokens: Value) -> None:
        """A better count for the latest model call that had any, now that the loss has shown its labels."""
        self.put((Emitter.tokens, tokens))

    def tokens_in_doubt(self, nothing: Value) -> None:
        """The step's tokens are known only if this turns out to be 0."""
        self.put((Emitter.tokens_in_doubt, nothing))

    def generated(self, tokens: Value) -> None:
        """The latest model calls generated that many tokens."""
        self.put((Emitter.generated, tokens))

    def pipeline(self, stages: facts.Stages) -> None:
        self.put((Emitter.pipeline, stages))

    def context_parallel(self, share: facts.Share) -> None:
        self.put((Emitter.context_parallel, share))

    def tied_weight(self, parameter: int) -> None:
        """By its key in `Call.parameters`. An earlier stage of the pipeline has it too."""
        self.put((Emitter.tied_weight, parameter))

    def backward(self, start: float, end: float, loss: Value | None, found: int | None, repeat: bool) -> None:
        """`found`: how many of the operations whose FLOPs were counted are in its graph, if that was checked."""
        self.put((Emitter.backward, start, end, loss, found, repeat))

    def graph_is_cut(self) -> None:
        """The coming backward pass ends at a tensor that is no parameter, from which a later pass may go on."""
        self.put((Emitter.graph_is_cut,))

    def dry_run(self) -> None:
        """The gradients of the backward passes so far were thrown away, before the first step."""
        self.put((Emitter.dry_run,))

    def update_aside(self, end: float) -> None:
        """An optimizer stepped whose model only serves to evaluate the one that is being trained."""
        self.put((Emitter.update_aside, end))

    def loss_divided(self, micro_batches: int) -> None:
        """A library divided the latest backward pass's loss by that many, which a step may fall short of."""
        self.put((Emitter.loss_divided, micro_batches))

    def update(
        self, start: float, end: float, optimizer: facts.Optimizer, existing: int, rates: list[Value | None]
    ) -> None:
        """An optimizer stepped. `existing`: how many the script has. `rates`: the learning rate of each group."""
        self.put((Emitter.update, start, end, optimizer, existing, rates))

    def phase(self, start: float, end: float, name: str) -> None:
        """Time in a step that belongs to one of `phases.IN_STEP`, and that no other fact covers."""
        self.put((Emitter.phase, start, end, name))

    def compilation(self, start: float, end: float, phase: str | None) -> None:
        """`phase`: that of the hook around it, if any. It may hold earlier ones."""
        self.put((Emitter.compilation, start, end, phase))

    def recompiled(self, reason: str) -> None:
        self.put((Emitter.recompiled, reason))

    def scaled_update(self, scale: Value, skipped: Value | None) -> None:
        """A gradient scaler made the latest update, or skipped it."""
        self.put((Emitter.scaled_update, scale, skipped))

    def gradient_norm(self, norm: Value, scaled: bool) -> None:
        self.put((Emitter.gradient_norm, norm, scaled))

    def gradients(self, optimizer: facts.Optimizer, has_any: bool) -> None:
        """Whether any of its parameters has a gradient, in the coming update and until this is called again."""
        self.put((Emitter.gradients, optimizer, has_any))

    def note(self, note: Note) -> None:
        """What a look at the weights, the gradients or the inputs has shown, in the step under way."""
        self.put((Emitter.note, note))

    def resumed(self, steps: int, source: str) -> None:
        """The run resumes after that many steps."""
        self.put((Emitter.resumed, steps, source))

    def restored(self, steps: int) -> None:
        """An optimizer was loaded with that step count. It numbers the first step, until an update tells better."""
        self.put((Emitter.restored, steps))

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """A save or a load has stopped blocking the thread. An asynchronous one gets a `scope_end` later."""
        self.put((Emitter.checkpoint, checkpoint))

    def stage_saves(self) -> None:
        """From now on, saves only prepare files that a later save gathers, as under Ray Train."""
        self.put((Emitter.stage_saves,))

    def scalar(self, name: str, value: Value, reduction: str | None) -> None:
        """A number that a framework or a tracker logged. No name has a special meaning."""
        self.put((Emitter.scalar, name, value, reduction))

    def counter_begin(self, counter: facts.LoopCounter, position: float) -> None:
        self.put((Emitter.counter_begin, counter, position))

    def counter_move(self, counter: facts.LoopCounter, position: float) -> None:
        self.put((Emitter.counter_move, counter, position))

    def counter_end(self, counter: facts.LoopCounter) -> None:
        self.put((Emitter.counter_end, counter))

    # What this rank did with other ranks.

    def peer_wait(self, start: float, end: float, phase: str | None, where: facts.WaitedIn | None = None) -> None:
        """The thread was blocked until other ranks had done their part. `phase`: that of the hook around it, if any."""
        self.put((Emitter.peer_wait, start, end, phase, where))

    def untimed_peer_wait(self) -> None:
        """The steps hold a wait that no hook can time, so the sum of the others would be too low."""
        self.put((Emitter.untimed_peer_wait,))

    def point_to_point(self) -> None:
        """It sent to one rank, or received from one."""
        self.put((Emitter.point_to_point,))

    def replica(self, replica: facts.Replica) -> None:
        self.put((Emitter.replica, replica))

    # What a device reported.

    def device_times(self, times: facts.DeviceTimes) -> None:
        """Just before the update or the step's end that they lead up to."""
        self.put((Emitter.device_times, times))

    def memory(self, memory: facts.Memory) -> None:
        self.put((Emitter.memory, memory))

    def memory_parts(self, parts: facts.MemoryParts | None) -> None:
        self.put((Emitter.memory_parts, parts))

    def out_of_memory(
        self, at: float, message: str, memory: facts.Memory | None, parts: facts.MemoryParts | None = None
    ) -> None:
        self.put((Emitter.out_of_memory, at, message, memory, parts))

    # What the script marked through the API.

    def step_begin(self, at: float, waited: float, samples: Value | None, tokens: Value | None) -> None:
        """`waited`: the seconds that its batch took to come."""
        self.put((Emitter.step_begin, at, waited, samples, tokens))

    def step_end(
        self,
        at: float,
        loss: Value | None,
        samples: Value | None,
        tokens: Value | None,
        outcome: str | None,
        count: int,
    ) -> None:
        """`outcome`: None, an exception's class name, `ABANDONED` or `DROPPED`. `count`: the steps it stands for."""
        self.put((Emitter.step_end, at, loss, samples, tokens, outcome, count))

    def log(self, name: str, value: Value, reduction: str | None) -> None:
        """As `scalar`, but `loss`, `learning_rate` and `gradient_norm` are the metrics of those names."""
        self.put((Emitter.log, name, value, reduction))

    def scope_begin(self, scope: Scope) -> None:
        self.put((Emitter.scope_begin, scope))

    def scope_end(self, scope: Scope, at: float) -> None:
        self.put((Emitter.scope_end, scope, at))

    def rollout_begin(self, at: float) -> None:
        self.put((Emitter.rollout_begin, at))

    def rollout_end(self, at: float, generated_tokens: Value | None) -> None:
        self.put((Emitter.rollout_end, at, generated_tokens))

    def environment_steps(self, count: float) -> None:
        """The latest rollout took that many, in all its environments together."""
        self.put((Emitter.environment_steps, count))

    # What a trainer told its callback.

    def fit_begin(self, at: float, trainer: facts.Trainer) -> None:
        self.put((Emitter.fit_begin, at, trainer))

    def fit_plan(self, plan: facts.FitPlan) -> None:
        self.put((Emitter.fit_plan, plan))

    def fit_layout(self, role: facts.Role) -> None:
        self.put((Emitter.fit_layout, role))

    def fit_step_begin(self, at: float) -> None:
        self.put((Emitter.fit_step_begin, at))

    def fit_step_end(
        self, at: float, loss: Value | None, amounts: facts.Amounts, outcome: str | None, count: int
    ) -> None:
        """As `step_end`."""
        self.put((Emitter.fit_step_end, at, loss, amounts, outcome, count))

    def fit_end(self, at: float, reason: str | None) -> None:
        """`reason`: why it stopped early, if it did."""
        self.put((Emitter.fit_end, at, reason))

    def alive(self, at: float) -> None:
        """Progress that is no step, such as a batch of an evaluation. It only keeps a stall from being reported."""
        self.put((Emitter.alive, at))
