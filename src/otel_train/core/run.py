"""One run: takes facts in the order they happened, and makes steps, epochs, evaluations and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from otel_train.core import facts
from otel_train.core.device_time import DeviceTimeline
from otel_train.core.epochs import Epochs
from otel_train.core.eta import Interruptions
from otel_train.core.facts import Call, Fact, Optimizer, Pass
from otel_train.core.grouping import UpdateGroups
from otel_train.core.later import Reading, add
from otel_train.core.ledger import Ledger
from otel_train.core.loop import Loop
from otel_train.core.pauses import Pauses
from otel_train.core.plans import Plans
from otel_train.core.records import Checkpoint, Epoch, Evaluation, Interval, Step, add_found, did_its_work
from otel_train.core.subject import Subject
from otel_train.core.tally import Logged, Tally
from otel_train.settings import Settings

_IGNORED_WHILE_EVALUATING = {facts.FETCH, facts.FORWARD, facts.BACKWARD, facts.UPDATE, facts.GRADIENT_NORM}


class Run:
    def __init__(self, start: float, settings: Settings) -> None:
        self.start = start
        self.state = "running"
        self.error: str | None = None
        self.start_step: int | None = None
        self.start_source: str | None = None
        self.steps = 0
        self.gradient_norm: Reading | None = None
        self.subject = Subject()
        self.ledger = Ledger(start)
        self._device = DeviceTimeline(self.ledger)
        self.tally = Tally(settings, self.subject, self._device)
        self.plans = Plans()
        self.interruptions = Interruptions()
        self.epochs = Epochs(self._epoch_finished, self._steps_done)
        self.pauses = Pauses(self.ledger, self._pause_finished)
        self._loop = Loop(self)
        self._groups = UpdateGroups(self._step_finished)
        self._explicit = False  # the API has marked a step, so updates no longer do
        self._open_steps = 0
        self._step_began = 0.0
        self._shortest_body = float("inf")
        self._last_step: Step | None = None
        self._updated_until = self._trained_until = start
        self._handlers: dict[int, Callable[..., None]] = {
            facts.FETCH: self._loop.fetch,
            facts.PASS_END: self._loop.pass_ended,
            facts.FORWARD: self._loop.forward,
            facts.BACKWARD: self._backward,
            facts.UPDATE: self._update,
            facts.GRADIENT_NORM: self._gradient_norm,
            facts.RESUMED: self._resumed,
            facts.STEP_BEGIN: self._step_begin,
            facts.STEP_END: self._step_end,
            facts.SCOPE_BEGIN: self._scope_begin,
            facts.SCOPE_END: self._scope_end,
            facts.CHECKPOINT: self._checkpoint,
            facts.LOG: self._log,
            facts.DEVICE_TIMES: self._device_times,
            facts.MEMORY: self.subject.set_memory,
            facts.PROGRESS_BEGIN: lambda progress, at: self.plans.begin(progress, at, self._steps_done()),
            facts.PROGRESS: self._progress,
            facts.PROGRESS_END: lambda progress: self.plans.end(progress, self._steps_done()),
        }

    @property
    def step_number(self) -> int:
        return (self.start_step or 0) + self.steps

    @property
    def first_step_counts(self) -> bool:
        """A resumed run has its rates at once, unless an accelerator may still be working on that step."""
        return bool(self.start_step) and not self.subject.accelerated

    @property
    def work_began(self) -> float | None:
        return self._loop.work.began

    @property
    def inside_declared_scope(self) -> bool:
        return bool(self._open_steps or self.pauses.declared or (self.epochs.declared and self.epochs.open))

    def take(self, stream: Iterable[Fact]) -> None:
        handlers, pauses = self._handlers, self.pauses
        for fact in stream:
            if not (pauses.evaluating and fact[0] in _IGNORED_WHILE_EVALUATING):
                handlers[fact[0]](*fact[1:])
        self.tally.advance()

    def tick(self, now: float) -> None:
        """Time has passed, and every fact up to now has been taken."""
        work = self._loop.work
        # The first step's number may depend on whether a restored schedule is about to move.
        if self.steps or self.start_step is not None or work.micro_steps or not self.plans.may_move():
            self._groups.close_if_settled(now, work.fetched)
        self.tally.advance()

    def finish(self, now: float, state: str, error: str | None = None) -> None:
        self.pauses.close_declared(now)
        work = self._loop.work
        if self._open_steps and not error and work.shows_work:
            self._step_end(now, None, work.samples, work.declared_tokens, None)
        self._loop.close()
        self.pauses.close_inferred()
        self._groups.close()
        work = self._loop.work
        if error and (self._open_steps or (work.began is not None and not self._explicit)):
            self._fail(work, now, error)
        if self.epochs.open is not None and self.epochs.at(now):
            self.epochs.open.error = error
        self.epochs.close(now)
        self.tally.waiting.append(None)
        self.tally.advance(give_up=True)
        self._device.close(now)
        self.ledger.close(work, now, self.subject.accelerated)
        self.state, self.error = state, error

    def innermost(self, now: float) -> Interval | None:
        """The interval under which a span of the script's own belongs."""
        if self.pauses.declared:
            return self.pauses.declared[-1]
        return self._loop.work if self._open_steps else self.epochs.at(now)

    def evaluated(self, start: float, end: float, data: Pass | None) -> None:
        self.pauses.evaluated(max(start, self._trained_until), end, data)

    def evaluation_ended(self, data: Pass, end: float | None) -> None:
        self.pauses.evaluation_ended(data, end)

    def trains_on(self, data: Pass) -> None:
        epochs = self.epochs
        if data is not epochs.lead:
            self.pauses.close_inferred()
            epochs.trains_on(data, self._updated_until)
        if data is epochs.lead:
            self._loop.work.parent = epochs.open

    def trains(self, call: Call) -> None:
        self.subject.add_call(call)

    def _backward(self, start: float, end: float, loss: Reading | None, found: int | None, repeat: bool) -> None:
        loop = self._loop
        after_forward = bool(loop.calls)
        loop.micro_step(repeat)
        if self.pauses.inferred is not None:
            self.pauses.close_inferred()
        work = loop.work
        if work.began is None:
            work.began = start
        if after_forward and self.ledger.last_pause_end <= loop.busy_until < start:
            work.forward += start - loop.busy_until  # computing the loss
        work.backward += end - start
        if not repeat:
            work.loss = loss if work.loss is None else add(work.loss, loss)
        if found is not None:
            work.found_operations = add_found(work.found_operations, found)
        work.micro_steps += 1
        loop.busy_until = self._trained_until = end

    def _update(
        self, start: float, end: float, optimizer: Optimizer, existing: int, rates: list[Reading | None]
    ) -> None:
        loop, work = self._loop, self._loop.work
        if start < self._updated_until:  # an optimizer that wraps the one before
            return
        first_update = self.subject.add_update(optimizer, rates)
        if not work.micro_steps:
            self._settle()
        if work.began is None:
            work.began = start
        if start < loop.busy_until:  # a closure ran the forward and backward passes
            start = min(loop.busy_until, end)
        work.optimizer += end - start
        work.updated = True
        loop.busy_until = self._updated_until = self._trained_until = end
        if not self._explicit:
            self._close_work(end)
            self._groups.add(work, optimizer, existing, first_update)
            self.epochs.updated(work.parent, end)

    def _settle(self) -> None:
        """A step ends with no backward pass that we saw."""
        if self._loop.calls or self._loop.fetched:
            self._loop.micro_step()
        self.pauses.close_inferred()

    def _close_work(self, end: float) -> None:
        work, epochs = self._loop.work, self.epochs
        self._loop.work = Step()
        work.end = end
        if work.parent is None and epochs.open is not None:
            work.parent = epochs.at(end)

    def _step_finished(self, step: Step) -> None:
        if not step.start:
            step.start = self.ledger.start_of(step.end if step.began is None else step.began)
        self.ledger.step(step, self.subject.accelerated)
        self.steps += 1
        if self.steps == 1 and self.start_step is None and (before := self.plans.steps_before(self.epochs.span())):
            self.start_step, self.start_source = before, "lr_schedule"
        step.number = self.step_number
        self._last_step = step
        self.tally.waiting.append(step)

    def _fail(self, step: Step, end: float, error: str) -> None:
        """A step that raised gets a span, but is not counted."""
        step.start = step.start or self.ledger.start_of(end if step.began is None else step.began)
        step.end, step.error, step.number = end, error, self.step_number + 1
        step.parent = step.parent or self.epochs.at(end)
        self.tally.waiting.append(step)

    def _step_begin(self, now: float, waited: float, samples: Reading | None, tokens: Reading | None) -> None:
        self._explicit = True
        self._open_steps += 1
        self._step_began = now
        if self._groups.parts:
            self._groups.close()
        loop, work = self._loop, self._loop.work
        if loop.calls or loop.feeding:
            loop.training_begins()
            self.pauses.close_inferred()
        work.samples, work.declared_tokens = samples, tokens
        work.waited += waited
        now -= waited
        if not work.start:
            work.start = self.ledger.start_of(now if work.began is None else min(now, work.began))
        if work.parent is None and self.epochs.open is not None:
            work.parent = self.epochs.at(now)

    def _step_end(
        self,
        now: float,
        loss: Reading | None,
        samples: Reading | None,
        tokens: Reading | None,
        outcome: str | None,
    ) -> None:
        if not self._open_steps:  # it began in the run before this one
            return
        self._open_steps -= 1
        work, body = self._loop.work, now - self._step_began
        if loss is not None and work.reported_loss is None:
            work.reported_loss, work.loss_source = loss, "returned"
        if outcome == facts.ABANDONED:
            long_enough = body >= self._shortest_body / 2
            outcome = None if did_its_work(work, self._last_step, long_enough) else facts.DROPPED
        if outcome is not None:
            if outcome != facts.DROPPED:
                self._loop.training_begins()
                self._fail(work, now, outcome)
            work.end = now
            self._loop.work = Step()
            return
        self._shortest_body = min(self._shortest_body, body)
        if not work.micro_steps:
            self._settle()
        work.samples, work.declared_tokens = samples, tokens
        self._trained_until = now
        self._close_work(now)
        self._groups.hold(work)
        self.epochs.updated(work.parent, now)

    def _scope_begin(self, scope: Epoch | Evaluation | Checkpoint) -> None:
        if isinstance(scope, Epoch):
            self.epochs.begin(scope)
        else:
            if isinstance(scope, Evaluation):
                self.pauses.close_inferred()
            self._place(scope)
            self.pauses.begin(scope)

    def _scope_end(self, scope: Epoch | Evaluation | Checkpoint, end: float) -> None:
        if scope is self.epochs.open:
            self.epochs.close(end)
        elif not isinstance(scope, Epoch):
            self.pauses.end(scope, end)
            if isinstance(scope, Evaluation) and self.epochs.open is None:
                self.tally.waiting.append(None)

    def _checkpoint(self, checkpoint: Checkpoint) -> None:
        self._place(checkpoint)
        self.pauses.seen(checkpoint)

    def _place(self, pause: Evaluation | Checkpoint) -> None:
        declared = self.pauses.declared
        inside = declared and declared[-1].start <= pause.start
        pause.parent = declared[-1] if inside else self.epochs.at(pause.start)
        pause.step_number = (self.start_step or 0) + self._steps_done()

    def _steps_done(self) -> int:
        """A step whose update is done counts, even where it has not been closed yet."""
        return self.steps + (bool(self._groups.parts) or (self._open_steps > 0 and self._loop.work.updated))

    def _pause_finished(self, pause: Evaluation | Checkpoint, placed: bool) -> None:
        if not placed:
            self._place(pause)
        self.interruptions.add(pause, pause.step_number - (self.start_step or 0))
        self.tally.waiting.append(pause)

    def _epoch_finished(self, epoch: Epoch) -> None:
        self._groups.close()
        if self._loop.work.parent is epoch:
            self._loop.work.parent = None
        self.tally.waiting.append(epoch)

    def _gradient_norm(self, norm: Reading) -> None:
        self.gradient_norm = norm

    def _resumed(self, steps: int) -> None:
        if self.start_step is None and not self.steps and not self._groups.parts:
            self.start_step, self.start_source = steps, "optimizer"

    def _device_times(self, times: facts.DeviceTimes) -> None:
        self._loop.work.device_times += (times,)

    def _progress(self, progress: facts.Progress, position: float) -> None:
        done = self._steps_done()
        in_first_step = not self.steps and bool(done) != bool(self._loop.work.micro_steps and not self._open_steps)
        self.plans.move(progress, position, done, in_first_step)

    def _log(self, name: str, value: Reading, reduction: str | None) -> None:
        if name == "loss":
            if not (self.pauses.evaluating or self._loop.is_evaluating()):
                self._log_loss(value)
                return
            name = "evaluation/loss"
        logged = Logged(name, value, reduction)
        if reduction is None or self.pauses.evaluating:
            self.tally.waiting.append(logged)
        else:
            self._loop.when_decided(lambda: self.tally.waiting.append(logged))

    def _log_loss(self, loss: Reading) -> None:
        loop = self._loop
        under_way = self._open_steps or loop.work.micro_steps or (loop.calls and loop.calls[-1][2].grad)
        if not under_way and self._groups.parts:
            step = self._groups.parts[-1]
        elif under_way or self._last_step is None:
            step = loop.work
        else:  # its step is sent already
            self.tally.waiting.append(Logged("loss", loss, None))
            return
        step.reported_loss, step.loss_source = loss, "log"
