"""Groups batches, model calls and updates into numbered steps. A step ends with an update, or where it is marked."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from math import inf

from otel_train._internal.core import facts
from otel_train._internal.core.facts import Call, Optimizer, Pass
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.inferences.loop import Loop
from otel_train._internal.core.intervals import Block, Epoch, Stage, Step, add_found, did_its_work
from otel_train._internal.core.learning.notes import Note, Origin
from otel_train._internal.core.pending import Value, add, divide, replace_unless_nonfinite
from otel_train._internal.core.plan.counters import Plans
from otel_train._internal.core.plan.fits import TRAINER
from otel_train._internal.core.stalls.peer_waits import PeerWaits
from otel_train._internal.core.steps.device_time import fewer_device_times
from otel_train._internal.core.steps.epochs import Epochs
from otel_train._internal.core.steps.pauses import Pauses
from otel_train._internal.core.steps.tally import LateLoss, Tally
from otel_train._internal.core.steps.trained import Trained
from otel_train._internal.core.steps.update_groups import UpdateGroups
from otel_train._internal.schema.thresholds import FIRST_STEPS

_REMEMBERED_ENDS = 3
_MAX_NOTES = 1024


class Steps:
    def __init__(self, phase_times: PhaseTimes, trained: Trained, plans: Plans, pauses: Pauses, tally: Tally) -> None:
        self.count = 0
        self.start_step: int | None = None
        self.start_source: str | None = None
        self.open_marks = 0
        self.rate_is_logged = False  # by the script, in place of the optimizer's
        self.accumulates = False
        self.prefetched = False  # another thread reads a loader, and no hook can time the steps' wait for that thread
        self.at_once = 1  # the steps that the latest one stood for
        self.profile: str | None = None  # the trace that is being taken
        self.stage: Stage | None = None
        self.latest_ends: deque[float] = deque(maxlen=_REMEMBERED_ENDS)
        self.inert: Counter[str] = Counter()  # steps whose update could change nothing, by the reason
        self.peer_waits = PeerWaits(phase_times)
        self.loop = Loop(self)
        self.epochs = Epochs(self._epoch_finished, self.done)
        self._phase_times, self._trained, self._plans = phase_times, trained, plans
        self._pauses, self._tally = pauses, tally
        self._learning, self._mistakes = tally.learning, tally.mistakes
        self._groups = UpdateGroups(self._finished)
        self._explicit = False  # the API or a trainer marks the steps, so updates don't
        self._by_api = self._trainer_mark = False
        self._mark_began = 0.0
        self._shortest_body = inf
        self._last: Step | None = None
        self._restored = False  # `start_step` is only that of an optimizer that may never step
        self._on_trial: tuple[Step, float, float] | None = None  # the first step, and when its rollout may have been
        self._since_update: Value | None = None  # the loss, in a marked step that has had an update already
        self._graph_is_cut = False  # that of the coming backward pass
        self._unconfirmed: Step | None = None  # the work up to the first change of the weights by hand
        self._read_elsewhere: Pass | None = None
        self._updated_until = self._trained_until = phase_times.start

    @property
    def number(self) -> int:
        """The number of the latest closed step."""
        return (self.start_step or 0) + self.count

    @property
    def number_under_way(self) -> int:
        groups = self._groups
        return self.number + 1 + (groups.parts[0].count if groups.looks_complete(self.loop.work.fetched) else 0)

    @property
    def latest_number(self) -> int:
        """The number of the step under way, or else of the one just ended."""
        return self.number_under_way if self.under_way else (self.start_step or 0) + self.done()

    @property
    def micro_batches(self) -> int | None:
        """Of a pipeline's latest step."""
        if (stages := self._trained.layout.stages) is None or self._last is None:
            return None
        return stages.micro_batches or self._last.micro_steps or None

    @property
    def under_way(self) -> bool:
        loop = self.loop
        return bool(self.open_marks or loop.work.micro_steps or (loop.calls and loop.calls[-1][2].grad))

    def place_of_a_value(self) -> tuple[int, float]:
        """The steps since the run began, and the time, for one that is logged now."""
        loop = self.loop
        evaluates = self._pauses.evaluating or (loop.calls and not loop.calls[-1][2].train_mode and not self.open_marks)
        steps = self.done() if evaluates and not loop.work.micro_steps else self.latest_number - (self.start_step or 0)
        return steps, max(loop.busy_until, self._trained_until, self._mark_began, self._phase_times.last_pause_end)

    def done(self) -> int:
        """A step whose update is done counts, even where it has not been closed yet."""
        parts = self._groups.parts
        return self.count + (parts[0].count if parts else self.open_marks > 0 and self.loop.work.updated)

    def unclosed(self) -> Iterator[tuple[Step, int]]:
        """The work that no closed step holds yet, with its step's number."""
        for part in self._groups.parts:
            yield part, self.number + part.count
        yield self.loop.work, self.number_under_way

    def unclosed_losses(self) -> list[float] | None:
        """None unless the loop is past its first steps, and each step is one backward pass and one update."""
        losses = [work.loss for work in (*self._groups.parts, self.loop.work) if work.micro_steps]
        is_plain = self._last and self._last.micro_steps == 1 == self._groups.usual_parts and not self._explicit
        known = [loss for loss in losses if type(loss) is float]
        return known if is_plain and self.count >= FIRST_STEPS and len(known) == len(losses) else None

    def tick(self, now: float) -> None:
        work = self.loop.work
        # The first step's number may depend on whether a restored schedule is about to move.
        if self.count or self.start_step is not None or work.micro_steps or not self._plans.may_move():
            self._groups.close_if_settled(now, work.fetched)

    def close(self, now: float, error: str | None) -> None:
        work = self.loop.work
        if self.open_marks and not error and work.shows_work:
            self.mark_end(now, None, work.samples, work.declared_tokens, None)
        self.loop.close()
        self._pauses.end_training_aside()
        self._groups.close()
        work = self.loop.work
        if error and (self.open_marks or (work.began is not None and not self._explicit)):
            self._fail(work, now, error)

    def drop_nonfinite_work(self, now: float, error: str) -> None:
        """`NonFiniteError` is about to be raised. If the script catches it, the next step starts clean."""
        if self.loop.work.nonfinite and not self._explicit:
            self._groups.close_if_settled(inf, self.loop.work.fetched)
            self._fail(self.loop.work, now, error)
            self.loop.work = Step()

    def evaluated(self, start: float, end: float, data: Pass | None) -> None:
        self._pauses.evaluated(max(start, self._trained_until), end, data)

    def evaluation_ended(self, data: Pass, end: float | None) -> None:
        self._pauses.evaluation_ended(data, end)

    def rolled_out(self, start: float, end: float) -> None:
        self._pauses.close_inferred()
        self.loop.rollouts.seen = True
        work = self.loop.work
        if seconds := self._phase_times.unpaused(start, end):
            work.seconds["rollout"] += seconds
            self._phase_times.labels.append((start, end, "rollout"))
            work.began = start if work.began is None else min(start, work.began)
        if self.loop.rollouts.trial is not None:
            self._on_trial, work.rollout_in_doubt = (work, start, end), True

    def first_rollout_decided(self, was_one: bool) -> None:
        if self._on_trial is None:
            return
        (step, start, end), self._on_trial = self._on_trial, None
        if was_one:
            self._tally.totals.count_cycles_from_the_start()
            return
        if step.number:
            self._phase_times.move(step.seconds["rollout"], "rollout", "evaluation")
        else:
            self._phase_times.pause("evaluation", start, end)
        step.seconds["rollout"], step.generated_tokens, self._tally.totals.generated_tokens = 0.0, None, None
        self._pauses.evaluated_earlier(start, end, self.start_step or 0)

    def dry_run(self) -> None:
        if not (self.count or self._groups.parts or self._explicit):
            self.loop.work = Step()

    def update_aside(self, end: float) -> None:
        """The work since the last update was a probe's, so it is part of an evaluation."""
        if not self._explicit:
            began, self.loop.work = self.loop.work.began, Step()
            self._pauses.evaluated(max(began or end, self._updated_until), end, None)
            self._pauses.lasts_through_training = True

    def graph_is_cut(self) -> None:
        self._graph_is_cut, loop = True, self.loop
        if loop.calls and not (loop.work.micro_steps or any(seen[2].grad for seen in loop.calls)):
            # As in GradCache: the loss is taken on the outputs of calls with no graph, which are then made again.
            loop.work.has_whole_loss = True
            loop.calls.clear()

    def tokens_in_doubt(self, nothing: Value) -> None:
        self.loop.work.tokens = add(self.loop.work.tokens, nothing)

    def fetch_elsewhere(self, data: Pass) -> None:
        self._read_elsewhere = data

    def trains_on(self, data: Pass) -> None:
        epochs = self.epochs
        if data is not epochs.lead:
            self._pauses.close_inferred()
            epochs.trains_on(data, self._updated_until)
        if data is epochs.lead:
            self.loop.work.parent = epochs.open

    def first_trains_on(self, data: Pass) -> None:
        self._mistakes.run(self._learning.repeats.pass_began, data, self.number_under_way)

    def trains(self, call: Call) -> None:
        self._trained.add_call(call)
        self._mistakes.run(self._learning.modes.called, call)

    def note(self, note: Note) -> None:
        if len((work := self.loop.work).notes) < _MAX_NOTES:
            work.notes += (note,)

    def backward(self, start: float, end: float, loss: Value | None, found: int | None, repeat: bool) -> None:
        loop = self.loop
        after_forward = bool(loop.calls)
        loop.micro_step(repeat, found)
        if self._pauses.inferred is not None:
            self._pauses.close_inferred()
        work = loop.work
        if work.notes and isinstance(origin := work.notes[-1], Origin) and len(work.batches) == work.micro_steps + 1:
            origin.batch = origin.batch or work.batches[-1]
        if work.began is None:
            work.began = start
        work.seconds["backward"] += end - start
        # The pass that goes on from a cut only carries the earlier passes' gradient, whatever its value is.
        goes_on = work.ended_at_a_cut and not (self._graph_is_cut or after_forward or work.updated)
        goes_on = goes_on or (work.has_whole_loss and work.micro_steps > 0 and not work.updated)
        work.ended_at_a_cut, self._graph_is_cut = self._graph_is_cut, False
        if not (repeat or goes_on):
            work.sums_losses = work.sums_losses or (work.updated and work.micro_steps > 0)
            work.loss = loss if work.loss is None else add(work.loss, loss)
            self._since_update = add(self._since_update, loss) if work.updated else None
        if found is not None:
            work.found_operations = add_found(work.found_operations, found)
        work.micro_steps += 1
        loop.busy_until = self._trained_until = end

    def loss_divided(self, micro_batches: int) -> None:
        self.loop.work.loss_weight += 1 / micro_batches

    def update(self, start: float, end: float, optimizer: Optimizer, existing: int, rates: list[Value | None]) -> None:
        loop, work = self.loop, self.loop.work
        if start < self._updated_until:  # an optimizer that wraps the one before
            return
        first_update = self._trained.add_update(optimizer, rates)
        if self._pauses.lasts_through_training:
            self._pauses.end_training_aside()
        if not work.micro_steps:
            self._settle()
        if work.began is None:
            work.began = start
        if start < loop.busy_until:  # a closure ran the forward and backward passes
            start = min(loop.busy_until, end)
        work.seconds["optimizer"] += end - start
        if self.peer_waits.unplaced:
            self.peer_waits.place("optimizer", start)
        if not work.updated and rates and optimizer is self._trained.first_optimizer and not self.rate_is_logged:
            work.learning_rate = rates[0]
        own_loss, self._since_update = self._since_update if work.updated else work.loss, None
        if existing > 1 and own_loss is not None and (index := self._trained.index_of(optimizer)) is not None:
            work.own_losses += ((index, own_loss),)
        if self._learning.modes.in_eval:
            self._mistakes.run(self._learning.modes.updated, optimizer, existing, self.number_under_way)
        work.updated, work.inert = True, self._trained.inert
        loop.busy_until = self._updated_until = self._trained_until = end
        if not self._explicit:
            self._close_work(end)
            if optimizer.by_hand and first_update:  # one change may be a pruning, or a load
                self._unconfirmed = work
                return
            if optimizer.by_hand and self._unconfirmed is not None:
                self._groups.add(self._unconfirmed, optimizer, existing, True)
                self._unconfirmed, self._tally.sources["steps"] = None, "weights"
            self._groups.add(work, optimizer, existing, first_update)
            self.epochs.updated(work.parent, end)

    def is_between_steps(self) -> bool:
        """Whether an update has just ended a step, past the first ones, and nothing is open or undecided."""
        loop = self.loop
        is_open = loop.work.began is not None or loop.calls or loop.feeding or self._pauses.inferred or self._explicit
        return not (is_open or self.profile or self._read_elsewhere) and self.count >= FIRST_STEPS

    def close_lone_update(self, optimizer: Optimizer) -> Step | None:
        """The latest step, closed and tallied, if it was one update by the optimizer that is about to make the next."""
        if not self._groups.holds_only(optimizer) or optimizer.by_hand:
            return None
        self._groups.close()
        self._tally.advance()
        return self._last

    def would_count_as(self, like: Step, call: Call, data: Pass | None) -> bool:
        """For steps that follow that one, each with this call on a batch of this pass."""
        epochs, work = self.epochs, self.loop.work
        is_fed_alike = data is None or (data.training and not data.batches and (epochs.declared or data is epochs.lead))
        in_same_scope = like.parent is (epochs.at(inf) or self.stage) and not work.parent
        is_untouched = not (work.device_times or work.loss_weight or work.gradient_norm or work.reported_loss)
        is_untouched = is_untouched and not (work.notes or like.skipped)
        is_accounted = self._phase_times.is_settled_at(like.end) and self.peer_waits.is_settled(like)
        is_plain = like.micro_steps == 1 and not (like.inert or self._trained.inert or self._trained.accelerated)
        return bool(is_fed_alike and in_same_scope and is_untouched and is_accounted and is_plain) and self.loop.knows(
            call
        )

    @property
    def vanished_rate(self) -> float:
        return self._trained.vanished_rate

    def add_steady(self, block: Block, steps: int, data: Pass | None) -> None:
        """The block's first so many."""
        self.count += steps
        self.latest_ends.extend(block.ends[:steps][-_REMEMBERED_ENDS:])
        self.loop.add_steady(steps, data)
        self._phase_times.add_steady(block, steps)

    def _settle(self) -> None:
        """For a step that ends with no backward pass that the hooks saw."""
        if self.loop.calls or self.loop.fetched:
            self.loop.micro_step()
        self._pauses.close_inferred()

    def _close_work(self, end: float) -> None:
        work, epochs = self.loop.work, self.epochs
        self.loop.work = Step()
        work.end, work.profile = end, self.profile
        if (data := self._read_elsewhere) is not None:
            # `step_iterator` times the wait. A thread that has taken the training over has brought its fetches along.
            self.prefetched, self._read_elsewhere = self.prefetched or not (work.waited or data.fetches), None
        if work.loss is not None and 0 < work.loss_weight < 1 - 1e-6:
            work.loss = divide(work.loss, work.loss_weight)
        if self._restored:
            self.start_after(None, None)
        if work.parent is None and epochs.open is not None:
            work.parent = epochs.at(end)
        if work.parent is None:
            work.parent = self.stage

    def _finished(self, step: Step) -> None:
        if not step.start:
            step.start = self._phase_times.start_of(step.end if step.began is None else step.began)
        if self.peer_waits.are_timed and not self._trained.accelerated:  # there the host runs ahead of its waits
            self.peer_waits.settle(step)
        if step.micro_steps > self._groups.usual_parts:
            self.accumulates = True
        if step.inert:
            self.inert[step.inert] += step.count
        first, self.at_once = not self.count, step.count
        self.count += step.count
        if first and self.start_step is None and (before := self._plans.steps_before(self.epochs.span())):
            self.start_step, self.start_source = before, "lr_schedule"
        step.number = self.number
        self._phase_times.end_step(step, self._trained.accelerated)
        self._last = step
        self.latest_ends.append(step.end)
        self._tally.waiting.append(step)

    def _fail(self, step: Step, end: float, error: str) -> None:
        """A step that raised gets a span, but is not counted."""
        step.start = step.start or self._phase_times.start_of(end if step.began is None else step.began)
        step.end, step.error, step.number = end, error, self.number + 1
        step.parent = step.parent or self.epochs.at(end)
        self._tally.waiting.append(step)

    def mark_begin(self, at: float, waited: float, samples: Value | None, tokens: Value | None) -> None:
        if not self._by_api:  # the API has priority over a trainer, and takes over its open step
            self._by_api, self._trainer_mark, self.open_marks = True, False, 0
        self._begin_mark(at, waited, samples, tokens)

    def trainer_begin(self, at: float) -> None:
        if not self._by_api:
            self._trainer_mark = True
            self._begin_mark(at, 0.0, None, None)

    def trainer_end(
        self, at: float, loss: Value | None, amounts: facts.Amounts, outcome: str | None, count: int
    ) -> None:
        work = self.loop.work
        if self._trainer_mark:
            self._trainer_mark, work.by_trainer = False, amounts
            if loss is not None and work.reported_loss is None:
                work.reported_loss, work.loss_source = loss, TRAINER
            self.mark_end(at, None, None, None, outcome, count)
        elif self.open_marks and not work.micro_steps:  # inside the script's own step, with no hook to see the loss
            work.loss, work.loss_source = add(work.loss, loss), TRAINER
            work.batch_samples = add(work.batch_samples, amounts.samples)

    def trainer_left(self) -> None:
        self._explicit = self._by_api

    def _begin_mark(self, at: float, waited: float, samples: Value | None, tokens: Value | None) -> None:
        self._explicit = True
        self.open_marks += 1
        self._mark_began = at
        if self._groups.parts:
            self._groups.close()
        loop, work = self.loop, self.loop.work
        if loop.calls or loop.feeding:
            loop.training_begins()
            self._pauses.close_inferred()
        work.samples, work.declared_tokens = samples, tokens
        work.waited += waited
        at -= waited
        if not work.start:
            work.start = self._phase_times.start_of(at if work.began is None else min(at, work.began))
        if work.parent is None and self.epochs.open is not None:
            work.parent = self.epochs.at(at)

    def mark_end(
        self,
        at: float,
        loss: Value | None,
        samples: Value | None,
        tokens: Value | None,
        outcome: str | None,
        count: int = 1,
    ) -> None:
        if not self.open_marks:  # it began in the run before this one
            return
        self.open_marks -= 1
        work, body = self.loop.work, at - self._mark_began
        if loss is not None and work.reported_loss is None:
            work.reported_loss, work.loss_source = loss, "returned"
        if outcome == facts.ABANDONED:
            long_enough = body >= self._shortest_body / 2
            outcome = None if did_its_work(work, self._last, long_enough) else facts.DROPPED
        if outcome is not None:
            if outcome != facts.DROPPED:
                self.loop.training_begins()
                self._fail(work, at, outcome)
            work.end = at
            self.loop.work = Step()
            return
        self._shortest_body = min(self._shortest_body, body)
        if not work.micro_steps:
            self._settle()
        work.samples, work.declared_tokens, work.count = samples, tokens, count
        self._trained_until = at
        self._close_work(at)
        self._groups.hold(work)
        self.epochs.updated(work.parent, at)

    def end_stage(self, stage: Stage, now: float) -> None:
        self.epochs.close(now)
        self._groups.close()
        stage.end, self.stage = now, None
        self._tally.waiting.append(stage)

    def _epoch_finished(self, epoch: Epoch) -> None:
        self._groups.close()
        if self.loop.work.parent is epoch:
            self.loop.work.parent = None
        self._tally.waiting.append(epoch)

    def start_after(self, steps: int | None, source: str | None) -> None:
        self.start_step, self.start_source, self._restored = steps, source, False

    def resumed(self, steps: int, source: str) -> None:
        overrides = self._restored or (source == TRAINER and self.start_source is not None)
        if (self.start_step is None or overrides) and not self.count and not self._groups.parts:
            self.start_after(steps, source)

    def restored(self, steps: int) -> None:
        if self.start_step is None:
            self.resumed(steps, "optimizer")
            self._restored = self.start_step is not None

    def device_times(self, times: facts.DeviceTimes) -> None:
        work = self.loop.work
        work.device_times = (*fewer_device_times(work.device_times), times)

    def scaled_update(self, skipped: Value | None) -> None:
        parts = self._groups.parts
        step = self.loop.work if self._explicit or not parts else parts[-1]
        step.skipped = add(step.skipped, skipped)

    def log_loss(self, loss: Value) -> None:
        under_way = self.under_way
        if not under_way and self._groups.parts:
            step = self._groups.parts[-1]
        elif under_way or self._last is None:
            step = self.loop.work
        else:
            self._tally.waiting.append(LateLoss(loss, self._last))
            return
        step.reported_loss, step.loss_source = replace_unless_nonfinite(step.reported_loss, loss), "log"
