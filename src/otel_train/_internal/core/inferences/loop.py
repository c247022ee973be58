"""Works out what batches and model calls were for.

Neither says so itself: an evaluation and a teacher's forward pass look alike until a backward pass follows,
or doesn't. So both wait here until one does, or until their loader moves on.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Protocol, TypeAlias

from otel_train._internal.core.facts import Call, DeviceTimes, Pass
from otel_train._internal.core.inferences.batches import ModelInput, place_taken, side_calls, take_batch
from otel_train._internal.core.inferences.rollouts import Rollouts
from otel_train._internal.core.intervals import Step
from otel_train._internal.core.pending import UNKNOWN, Value, add

_MAX_UNDECIDED = 2048
_MAX_CALLS = 8192  # more than most rollouts make
_MAX_WAITING_PASSES = 64
_REGULAR_MICRO_STEPS = 3
_PROMPT_SECONDS = 0.05
_FORGOTTEN_SECONDS = 1.0

# start, end, call, tokens, repeat, the pass whose batch was waiting
_Seen: TypeAlias = tuple[float, float, Call, Value | None, bool, Pass | None]


class LoopListener(Protocol):
    def evaluated(self, start: float, end: float, data: Pass | None) -> None: ...
    def evaluation_ended(self, data: Pass, end: float | None) -> None: ...
    def rolled_out(self, start: float, end: float) -> None: ...
    def first_rollout_decided(self, was_one: bool) -> None: ...
    def trains_on(self, data: Pass) -> None: ...
    def first_trains_on(self, data: Pass) -> None: ...
    def trains(self, call: Call) -> None: ...


class Loop:
    def __init__(self, listener: LoopListener) -> None:
        self.work = Step()
        self.busy_until = 0.0
        self.calls: list[_Seen] = []
        self.feeding: list[Pass] = []  # passes with a batch that nothing has trained on yet
        self.fetched = False  # since the last micro-step
        self.in_fit = False
        self.rollouts = Rollouts(listener.first_rollout_decided)
        self.generated: Value | None = None  # tokens, by the undecided calls
        self._listener = listener
        self._current: Pass | None = None
        self._input: ModelInput | None = None  # of this micro-step
        self._last_known: Call | None = None
        self._lasting: tuple[_Seen, DeviceTimes] | None = None
        self._micro_step = 0
        self._untrained: dict[int, tuple[int, int]] = {}  # the last two micro-steps in which each was called

    def fetch(self, start: float, end: float, data: Pass, samples: int | None) -> None:
        if data.training:
            work = self.work
            work.seconds["data"] += end - start
            if work.began is None:
                work.began = start
        else:
            if not data.fetches:  # the last batch of an evaluation that read ahead has been used by now
                for over in [each for each in self.feeding if each.training is False and each.end is not None]:
                    self._judge(over, over=True)
            self._judge(data)
            data.ahead = data.ahead or (data.fetches == 1 == len(data.batches) and not data.learning)
            made_earlier = not data.batches and start - data.start - data.waited > _PROMPT_SECONDS
            if data.since is None or made_earlier:
                data.since, data.waited = start, 0.0
            data.waited += end - start
            data.fetched_at = end
        data.fetches += 1
        data.batches.append(samples)
        if data not in self.feeding:
            self.feeding.append(data)
            if len(self.feeding) > _MAX_WAITING_PASSES:
                self._judge(self.feeding[0], over=True)
        self._current = data
        self.fetched = True
        self.busy_until = end

    def pass_ended(self, start: float, end: float, data: Pass, exhausted: bool) -> None:
        data.end, data.exhausted = end, exhausted
        if data.training:
            self.work.seconds["data"] += end - start
            return
        self._judge(data)
        if exhausted and data.training is False and data.ahead:  # its last batch is yet to be used
            data.batches.append(None)
            self.feeding += [] if data in self.feeding else [data]
            return
        if exhausted and data.training is None and data.batches and (self.in_fit or data.fetches == 1):
            return  # read to its end before any of it is used
        if data.training is False:
            self._listener.evaluation_ended(data, end if exhausted else None)
        if self._current is data and (exhausted or not data.batches):
            self._current = next((other for other in reversed(self.feeding) if other.end is None), None)

    def forward(self, start: float, end: float, call: Call, tokens: Value | None, repeat: bool) -> None:
        if self._lasting is not None:
            self._extend_last_call(start)
        data = self._current
        if data is not None:
            if not data.batches:
                data = None
            elif call.grad and call.train_mode:
                data.learning = True
        self.calls.append((start, end, call, tokens, repeat, data))
        self.busy_until = end
        if len(self.calls) > _MAX_CALLS:
            self._sort_calls()

    def call_lasts(self, times: DeviceTimes) -> None:
        self._lasting = (self.calls[-1], times) if self.calls else None

    def _extend_last_call(self, next_call: float = inf) -> None:
        """To when its result was ready. A script that went on without waiting for that lost no more time."""
        if self._lasting is not None:
            (seen, times), self._lasting = self._lasting, None
            if times.ready and self.calls and self.calls[-1] is seen:
                self.calls[-1] = seen[0], min(seen[1] + times.lag, next_call), *seen[2:]

    def correct_tokens(self, tokens: Value) -> None:
        for at in reversed(range(len(self.calls))):
            start, end, call, earlier, repeat, data = self.calls[at]
            if earlier is not None:
                self.calls[at] = start, end, call, tokens, repeat, data
                return

    def phase(self, start: float, end: float, name: str) -> None:
        work = self.work
        work.seconds[name] += end - start
        if work.began is None:
            work.began = start
        self.busy_until = end

    def when_decided(self, action: Callable[[], None]) -> None:
        """Run the action once it is known whether the current batch is for training."""
        data = self._current
        if data is not None and data.training is None and data.batches and len(data.deferred) < _MAX_UNDECIDED:
            data.deferred.append(action)
        else:
            action()

    def is_evaluating(self) -> bool:
        """Whether the latest call looks like one of a pass over evaluation data."""
        if not self.calls:
            return False
        _, _, call, _, _, data = self.calls[-1]
        return data is not None and not data.training and not (call.grad and call.train_mode)

    @property
    def current_pass(self) -> Pass | None:
        return self._current

    def seems_to_evaluate(self, fetching: bool) -> bool:
        """A guess for the stall threshold, which can't wait to see whether a backward pass follows."""
        data = self._current
        if data is not None and (fetching or self.fetched) and data.training is not None:
            return not data.training
        if not self.calls:
            return False
        call = self.calls[-1][2]
        return self.is_evaluating() or (call.optimized and not call.grad and not fetching)

    def training_begins(self, found: int | None = None) -> None:
        """Count the undecided batches and model calls as training, except those that look like an evaluation."""
        feeding = self.feeding
        if len(feeding) > 1 or (feeding and not feeding[0].training):
            latest = self.calls[-1][5] if self.calls else self._current
            for data in [data for data in feeding if data is not latest]:
                if _left_behind(data, latest) or self._was_only_scored(data):
                    self._judge(data, over=True)
            self._sort_calls(found)
            candidates = [data for data in feeding if data.training is not False] or feeding[-1:]
            for data in candidates:
                if not data.training:
                    self._claim(data)
        elif self.calls:
            self._sort_calls(found)

    def micro_step(self, repeat: bool = False, found: int | None = None) -> None:
        """A backward pass has run, so the undecided batches and model calls were its input."""
        calls, feeding = self.calls, self.feeding
        if len(calls) == 1 == len(feeding) and feeding[0].training and calls[0][2].grad and calls[0][2].train_mode:
            self._take(calls.pop())  # the usual case: one batch and one model call
        else:
            self.training_begins(found)
        work, given = self.work, self._input
        if feeding and not repeat:
            self._use_batches(work)
        # A GAN's later backward passes start from another model, and bring no new samples.
        if given is not None and given.first.model == work.lead_model and not repeat:
            rows = given.samples()
            work.input_rows = rows if work.input_rows is None else add(work.input_rows, rows)
        if self.rollouts.trial is not None:
            self.rollouts.trained_on(0 if given is None else given.first.rows or 0)
        self._input = None
        self._micro_step += 1
        self.fetched = False

    def knows(self, call: Call) -> bool:
        """Whether it is the call that was last trained on, and `micro_step` would have nothing to decide about it."""
        is_plain = call.grad and call.train_mode and not call.graph_operations and not self.rollouts.seen
        return call is self._last_known and is_plain and self._input is None and self._lasting is None

    def add_steady(self, steps: int, data: Pass | None) -> None:
        self._micro_step += steps
        if data is not None:
            data.fetches += steps

    def close(self) -> None:
        """The run is ending: decide all that is still undecided."""
        for data in list(self.feeding):
            if data.training is False or (data.training is None and data.end is not None):
                self._judge(data, over=True)
        self._sort_calls()
        self.rollouts.end_trial()
        for data in self.feeding:
            self._release(data)

    def _was_only_scored(self, data: Pass) -> bool:
        """Whether its batch went only through models in eval mode that don't run in every step, as a teacher does."""
        used = [] if data.training else [seen[2] for seen in self.calls if seen[5] is data]
        return bool(used) and not any(call.grad or call.train_mode or self._is_regular(call) for call in used)

    def _judge(self, data: Pass, over: bool = False) -> None:
        """The loader has moved on. If a model ran on its batch with no backward pass, that was an evaluation."""
        if data.learning and not over:
            return
        used = [seen for seen in self.calls if seen[5] is data] if not data.training else []
        if used:
            self.calls, self.generated = [seen for seen in self.calls if seen[5] is not data], None
            # A single batch through a model in training mode is only a check of the shapes.
            if not data.learning or data.exhausted or len(used) > 1:
                self._evaluated(used[0][0], used[-1][1], data)
        if used or over:
            self._drop(data)

    def _evaluated(self, start: float, end: float, data: Pass) -> None:
        data.training = False
        self._listener.evaluated(start if data.since is None else data.since, end, data)

    def _drop(self, data: Pass) -> None:
        data.batches.clear()
        data.waited, data.since, data.learning = 0.0, None, False
        if data in self.feeding:
            self.feeding.remove(data)
        self._release(data)

    def _release(self, data: Pass) -> None:
        while data.deferred:
            data.deferred.pop(0)()

    def _claim(self, data: Pass) -> None:
        data.training = True
        work = self.work
        work.seconds["data"] += data.waited
        if data.since is not None and (work.began is None or data.since < work.began):
            work.began = data.since
        self._listener.trains_on(data)
        self._listener.first_trains_on(data)
        self._release(data)

    def _use_batches(self, work: Step) -> None:
        given = self._input
        rows = 0 if given is None else given.total_rows
        for data in tuple(self.feeding):
            if not data.training:
                continue
            waiting = len(data.batches)
            samples = take_batch(data, rows, may_join=not self.in_fit)
            if len(work.batches) <= _MAX_UNDECIDED:
                work.batches += (None if (place := place_taken(data, waiting, self.in_fit)) is None else (data, place),)
            if not data.batches:
                self.feeding.remove(data)
            if samples != rows and samples and given is not None:
                work.batch_was_cut = work.batch_was_cut or given.is_part_of(samples)
                if self.rollouts.seen:  # the loader gives prompts, and what is trained on was made from them
                    samples = None
            size = UNKNOWN if samples is None else samples
            work.batch_samples = size if work.batch_samples is None else add(work.batch_samples, size)
            work.fetched = work.fetched or self.fetched
            self._listener.trains_on(data)

    def _sort_calls(self, found: int | None = None) -> None:
        self._extend_last_call()
        calls, self.calls = self.calls, []
        if len(calls) == 1 and calls[0][2].grad and calls[0][2].train_mode:
            self._take(calls[0])
            return
        fed = any(seen[5] is not None for seen in calls[-1:])
        prompted = fed and calls[0][5] is calls[-1][5]
        unused, is_rollout = self.rollouts.find([seen[2] for seen in calls], self._micro_step, fed, prompted, found)
        generated, self.generated = self.generated, None
        with_grad = [seen for at, seen in enumerate(calls) if seen[2].grad and at not in unused]
        aside = side_calls([seen[2] for seen in with_grad]) if len(with_grad) > 1 else set()
        lead = next((seen for seen in with_grad if seen[2].train_mode), with_grad[0] if with_grad else None)
        in_forward = False
        for at, seen in enumerate(calls):
            start, end, call, _, _, data = seen
            in_forward = in_forward or seen is lead
            if at in unused:
                if at == unused.start and is_rollout:
                    self._listener.rolled_out(start, calls[unused[-1]][1])
                    self.work.generated_tokens = add(self.work.generated_tokens, generated)
                continue
            if data is not None and data.training is False and not call.grad:
                self._evaluated(start, end, data)
                self._drop(data)
            elif in_forward or not self._is_evaluation(call, data is not None, lead[2] if lead else None):
                self._take(seen, is_input=call not in aside)
            elif data is not None and not data.training and len(self.feeding) > 1:
                self._evaluated(start, end, data)
                self._drop(data)
            else:
                self._listener.evaluated(start, end, None)

    def _is_evaluation(self, call: Call, fed: bool, lead: Call | None) -> bool:
        """For a model call that came before the step's own forward pass."""
        same_model = call.optimized if lead is None else call.model == lead.model
        if call.grad:
            return same_model and not call.train_mode
        if lead is not None and self.rollouts.is_target(call):
            return False
        if call.optimized or same_model:
            return (same_model and not fed) or (not call.train_mode and (same_model or not fed))
        return not (self._is_regular(call) or fed or call.train_mode)

    def _is_regular(self, call: Call) -> bool:
        """A teacher runs in every step; an averaged copy is evaluated now and then."""
        if len(self._untrained) > _MAX_UNDECIDED:
            self._untrained.clear()
        latest, before = self._untrained.get(call.model, (0, 0))
        if latest != self._micro_step:
            self._untrained[call.model] = latest, before = self._micro_step, latest
        return latest - before <= _REGULAR_MICRO_STEPS

    def _take(self, seen: _Seen, is_input: bool = True) -> None:
        start, end, call, tokens, repeat, _ = seen
        work = self.work
        if work.began is None or start < work.began:
            work.began = start
        work.seconds["forward"] += end - start
        flops = UNKNOWN if call.flops is None else call.flops
        work.flops = flops if work.flops is None else add(work.flops, flops)
        if call is not self._last_known:
            self._last_known = call
            self._listener.trains(call)
        if not call.grad:
            if self._input is None and call.optimized and work.lead_model not in (None, call.model):
                self._input = ModelInput(call)  # a generator, making this micro-step's input
            return
        work.graph_operations += call.graph_operations
        if not is_input:
            return
        if work.lead_model is None:
            work.lead_model = call.model
        if (given := self._input) is None:
            given = self._input = ModelInput(call)
        given.add(call)
        if tokens is not None and not repeat:
            work.tokens = add(work.tokens, tokens)


def _left_behind(data: Pass, latest: Pass | None) -> bool:
    """Whether the script has moved on from a pass: it is over, or one batch of it was only looked at."""
    if data.end is not None:
        return True
    if latest is None or data.training is not None or data.fetches > 1:
        return False
    return latest.follows(data) or (latest.since or 0.0) - data.fetched_at > _FORGOTTEN_SECONDS
