"""One run: takes the emitter's facts in order, and routes each to its handler."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from otel_train._internal.core import facts
from otel_train._internal.core.emitter import Emitter, Fact
from otel_train._internal.core.figures.phase_times import PhaseTimes
from otel_train._internal.core.figures.windows import Delays
from otel_train._internal.core.health.anomalies import Anomalies, GpuError, GpuThrottled, NonFinite, OutOfMemory
from otel_train._internal.core.health.detectors import Detectors
from otel_train._internal.core.health.lookout import Lookout
from otel_train._internal.core.health.numerics import Numerics
from otel_train._internal.core.intervals import Checkpoint, Epoch, Evaluation, Interval, Scope, Stage
from otel_train._internal.core.learning.ledger import SoFar
from otel_train._internal.core.pending import Value, add
from otel_train._internal.core.plan.counters import Plans
from otel_train._internal.core.plan.eta import Interruptions
from otel_train._internal.core.plan.fits import TRAINER, Fits
from otel_train._internal.core.speed.watch import SpeedWatch
from otel_train._internal.core.stalls.allowances import Position
from otel_train._internal.core.stalls.watchdog import Watchdog
from otel_train._internal.core.steps.device_time import DeviceTimeline
from otel_train._internal.core.steps.numbering import Steps
from otel_train._internal.core.steps.pauses import Pauses
from otel_train._internal.core.steps.steady import SteadySteps
from otel_train._internal.core.steps.tally import Logged, Tally, Watched
from otel_train._internal.core.steps.trained import Trained
from otel_train._internal.schema import curve_names
from otel_train._internal.schema.settings import Settings

_Arguments = ParamSpec("_Arguments")
# A save or a rollout is such a block too.
_IGNORED_IN_ANY_BLOCK = frozenset({Emitter.fetch, Emitter.fetch_elsewhere, Emitter.forward, Emitter.call_lasts})
_IGNORED_WHILE_EVALUATING = _IGNORED_IN_ANY_BLOCK | {
    Emitter.tokens,
    Emitter.tokens_in_doubt,
    Emitter.graph_is_cut,
    Emitter.update_aside,
    Emitter.generated,
    Emitter.loss_divided,
    Emitter.backward,
    Emitter.update,
    Emitter.phase,
    Emitter.gradient_norm,
    Emitter.note,
    Emitter.scaled_update,
    Emitter.fit_step_begin,
    Emitter.fit_step_end,
}
_MAX_REPLICAS = _MAX_GPU_FAULTS = 64


class Run:
    def __init__(self, start: float, settings: Settings) -> None:
        self.start = start
        self.state = "running"
        self.error: str | None = None
        self.gradient_norm: Value | None = None
        self.loss_scale: Value | None = None
        self.exited_in_loop = False  # by `sys.exit`, from a place that leads to a further step
        self.replicas: deque[facts.Replica] = deque(maxlen=_MAX_REPLICAS)  # that the sinks have yet to get
        self.gpu_faults: deque[facts.GpuFault] = deque(
            maxlen=_MAX_GPU_FAULTS
        )  # added by the thread that reads the GPUs
        self.trained = Trained()
        self.phase_times = PhaseTimes(start)
        self.anomalies = Anomalies()
        self.detectors = Detectors()
        self.numerics = Numerics(settings, self.anomalies, self.trained, self.detectors)
        self._device = DeviceTimeline(self.phase_times)
        self.tally = Tally(settings, self.trained, self._device, self.numerics, self.detectors.mistakes)
        self.learning = self.tally.learning
        self.detectors.mistakes.take_back = self.learning.ledger.standing.clear
        self.speed = SpeedWatch(self.phase_times, self.tally.totals, self.tally.step_samples)
        self.plans = Plans()
        self.fits = Fits()
        self.named_by_script: set[str] = set()  # those of `curve_names.OWN` that it has logged
        self.script = facts.Script()
        self.interruptions = Interruptions()
        self.pauses = Pauses(self.phase_times, self._pause_finished)
        self.steps = steps = Steps(self.phase_times, self.trained, self.plans, self.pauses, self.tally)
        self.epochs, self._loop, self.peer_waits = steps.epochs, steps.loop, steps.peer_waits
        self.watchdog = Watchdog(self.phase_times, self.tally, self.anomalies, self.peer_waits)
        self.detectors.stalls.take_back = self.watchdog.take_back
        self.detectors.memory.take_back = lambda: self.phase_times.windows.set_delays(Delays())
        self._steady = SteadySteps(steps, self.tally, self.plans)
        self._kept_layers_for: int | None = None  # the step of a first NaN
        self._rollouts: list[float] = []  # when each of those that are open began
        self._ignored: frozenset[object] = frozenset()
        self._handlers: dict[object, Callable[..., None]] = {}
        self._add_routes()

    def _add_routes(self) -> None:
        route, steps, loop = self._route, self.steps, self._loop
        route(Emitter.fetch, loop.fetch)
        route(Emitter.pass_end, loop.pass_ended)
        route(Emitter.fetch_elsewhere, steps.fetch_elsewhere)
        route(Emitter.forward, loop.forward)
        route(Emitter.call_lasts, loop.call_lasts)
        route(Emitter.tokens, loop.correct_tokens)
        route(Emitter.tokens_in_doubt, steps.tokens_in_doubt)
        route(Emitter.graph_is_cut, steps.graph_is_cut)
        route(Emitter.dry_run, steps.dry_run)
        route(Emitter.update_aside, steps.update_aside)
        route(Emitter.generated, self._generated)
        route(Emitter.pipeline, self.trained.layout.set_stages)
        route(Emitter.context_parallel, lambda share: setattr(self.trained.layout, "context", share))
        route(Emitter.tied_weight, self.trained.leave_out)
        route(Emitter.fit_layout, self.trained.layout.set_by_trainer)
        route(Emitter.environment_steps, self.tally.totals.add_environment_steps)
        route(Emitter.backward, steps.backward)
        route(Emitter.loss_divided, steps.loss_divided)
        route(Emitter.update, steps.update)
        route(Emitter.phase, self._phase)
        route(Emitter.compilation, self._compilation)
        route(Emitter.recompiled, self.speed.recompiled)
        route(Emitter.memory_parts, lambda parts: setattr(self.speed, "memory_parts", parts))
        route(Emitter.scaled_update, self._scaled_update)
        route(Emitter.gradient_norm, self._gradient_norm)
        route(Emitter.gradients, self.trained.set_gradients)
        route(Emitter.note, steps.note)
        route(Emitter.peer_wait, self.peer_waits.add)
        route(Emitter.untimed_peer_wait, self.peer_waits.some_are_untimed)
        route(Emitter.point_to_point, lambda: setattr(self.peer_waits, "point_to_point", True))
        route(Emitter.replica, lambda replica: self.replicas.append(replica))
        route(Emitter.resumed, steps.resumed)
        route(Emitter.restored, steps.restored)
        route(Emitter.checkpoint, self._checkpoint)
        route(Emitter.stage_saves, lambda: setattr(self.pauses, "staging", True))
        route(Emitter.scalar, self._scalar)
        route(Emitter.counter_begin, lambda counter, position: self.plans.begin(counter, position, steps.done()))
        route(Emitter.counter_move, self._counter_move)
        route(Emitter.counter_end, lambda counter: self.plans.end(counter, steps.done()))
        route(Emitter.device_times, steps.device_times)
        route(Emitter.memory, self.trained.set_memory)
        route(Emitter.out_of_memory, self._out_of_memory)
        route(Emitter.step_begin, steps.mark_begin)
        route(Emitter.step_end, steps.mark_end)
        route(Emitter.log, self._log)
        route(Emitter.scope_begin, self._scope_begin)
        route(Emitter.scope_end, self._scope_end)
        route(Emitter.rollout_begin, self._rollout_begin)
        route(Emitter.rollout_end, self._rollout_end)
        route(Emitter.fit_begin, self._fit_begin)
        route(Emitter.fit_plan, lambda plan: self.fits.plan(plan, steps.done()))
        route(Emitter.fit_step_begin, steps.trainer_begin)
        route(Emitter.fit_step_end, steps.trainer_end)
        route(Emitter.fit_end, self._fit_end)
        route(Emitter.alive, lambda at: None)  # only the watchdog needs it

    def _route(
        self, fact: Callable[Concatenate[Emitter, _Arguments], None], handler: Callable[_Arguments, None]
    ) -> None:
        """The type checker holds the handler to the arguments of the emitter's method."""
        self._handlers[fact] = handler

    @property
    def first_step_counts(self) -> bool:
        """A resumed run has its rates at once, unless an accelerator may still be working on that step."""
        return bool(self.steps.start_step) and not self.trained.accelerated

    @property
    def work_began(self) -> float | None:
        return self._loop.work.began

    @property
    def has_called_a_model(self) -> bool:
        return bool(self._loop.calls or self.pauses.evaluations or self.pauses.inferred)

    @property
    def peer_wait(self) -> float | None:
        """The seconds that this rank has waited for others."""
        return self._device.peer_wait if self.trained.accelerated else self.peer_waits.seconds

    @property
    def inside_declared_scope(self) -> bool:
        in_epoch = self.epochs.declared and self.epochs.open
        return bool(self.steps.open_marks or self.pauses.declared or in_epoch or self.fits.active)

    def configure(self, settings: Settings) -> None:
        """Before the first step."""
        self.tally.settings = settings
        self.numerics.configure(settings)
        self.learning.ledger.skipped = settings.skip_checks or ()

    def take(self, batch: Sequence[Fact]) -> None:
        handlers, stalls = self._handlers, self.detectors.stalls
        smooth = stalls.run(self.watchdog.note_progress, batch) is not False
        at, after_update = 0, True
        while at < len(batch):
            if after_update and smooth and not self._ignored:
                at = self._steady.take(batch, at)
            fact, at = batch[at], at + 1
            if not smooth:
                stalls.run(self.watchdog.follow, fact, self.activity)
            if fact[0] not in self._ignored:
                handlers[fact[0]](*fact[1:])
            after_update = fact[0] is Emitter.update
        self.tally.advance()

    def lookout(self) -> Lookout | None:
        """For the facts that come next. None unless the run is in a plain loop, and in no trouble."""
        losses = self.steps.unclosed_losses()
        is_clear = not (
            self._ignored or self.tally.waiting or self.tally.settings.watch or self.detectors.spikes.failure
        )
        return (
            Lookout(self.numerics.spikes, losses)
            if losses is not None and is_clear and self.watchdog.is_at_ease()
            else None
        )

    def tick(self, now: float) -> None:
        """Close what has timed out. Call it after every fact up to `now` has been taken."""
        self.steps.tick(now)
        self.pauses.release_staged(self.steps.number)
        self.tally.advance()
        self._check_unclosed_work(now)
        self._take_gpu_faults(now)
        self.detectors.mistakes.run(self._judge_learning, self.state)
        self.detectors.speed.run(self.speed.tick, now, self.steps.count, False)

    def finish(self, now: float, state: str, error: str | None = None) -> None:
        self.detectors.stalls.run(self.watchdog.close, now)
        self.pauses.close_declared(now)
        if self._rollouts:
            self.steps.rolled_out(self._rollouts[0], now)
        self.steps.close(now, error)
        if self.epochs.open is not None and self.epochs.at(now):
            self.epochs.open.error = error
        self.epochs.close(now)
        if self.steps.stage is not None:
            self.steps.end_stage(self.steps.stage, now)
        self.tally.waiting.append(None)
        self.tally.advance(give_up=True)
        self._check_unclosed_work(now)
        self._take_gpu_faults(now)
        self.detectors.mistakes.run(self._judge_learning, state)
        self._device.close(now)
        self.phase_times.close(self._loop.work, now, self.trained.accelerated)
        self.detectors.speed.run(self.speed.tick, now, self.steps.count, True)
        self.state, self.error = state, error

    def nonfinite_to_raise(self, now: float, error: str) -> NonFinite | None:
        """The first non-finite value since this was last asked. The caller raises that error."""
        self._check_unclosed_work(now)
        found, self.numerics.unraised = self.numerics.unraised, None
        if found is not None:
            self.steps.drop_nonfinite_work(now, error)
        return found

    def activity(self, hook: str | None) -> Position:
        """`hook` is the phase of the hook that the training thread is in, if any."""
        steps, declared = self.steps, self.pauses.declared
        phase = declared[-1].phase if declared and hook != Checkpoint.phase else hook or "other"
        if self._rollouts and not declared and hook != Checkpoint.phase:
            phase = "rollout"
        just_evaluated = phase == "other" and self.pauses.inferred_until >= self.watchdog.last_progress
        if just_evaluated or (phase in ("data", "other") and self._loop.seems_to_evaluate(fetching=phase == "data")):
            phase = Evaluation.phase
        if phase == "other" and not (hook or steps.done() or steps.under_way or self._loop.fetched):
            phase = "startup"
        if phase in (Evaluation.phase, Checkpoint.phase):
            number = (steps.start_step or 0) + steps.done()
        else:
            number = steps.number_under_way
        between_steps = not (hook or declared or steps.open_marks or self._rollouts)
        first = steps.number_under_way == (steps.start_step or 0) + 1 or self.fits.is_starting(steps.done())
        return Position(phase, number, first, between_steps, self.fits.is_over(steps.done()), self._loop.current_pass)

    def innermost(self, now: float) -> Interval | None:
        """The interval under which a span of the script's own belongs."""
        if self.pauses.declared:
            return self.pauses.declared[-1]
        return self._loop.work if self.steps.open_marks else self.epochs.at(now) or self.steps.stage

    def _check_unclosed_work(self, now: float) -> None:
        """A step may hang after its NaN loss, so open steps are checked too, once the finished ones have been."""
        if not self.tally.waiting:
            for work, number in self.steps.unclosed():
                self.numerics.check(work, number, now)

    def _judge_learning(self, state: str) -> None:
        steps, first, done = self.steps, self.trained.first_optimizer, self.tally.totals.steps
        if done:
            so_far = SoFar((steps.start_step or 0) + done, steps.latest_ends[-1], done, state)
            self.learning.judge(so_far, self._loop.rollouts.seen, first.location if first else None)
            self.learning.judge_resume(trainer_resumes=bool(steps.start_step) and steps.start_source == TRAINER)
        if self.numerics.first_nonfinite_step != self._kept_layers_for:
            self._kept_layers_for = self.numerics.first_nonfinite_step
            self.learning.layers.keep_recent()

    def _take_gpu_faults(self, now: float) -> None:
        while self.gpu_faults:
            kind = GpuThrottled if (fault := self.gpu_faults.popleft()).kind == "throttled" else GpuError
            self.anomalies.add(kind(self.steps.number, now, fault))

    def _fit_begin(self, at: float, trainer: facts.Trainer) -> None:
        self.fits.begin(trainer, self.steps.done())
        self._loop.in_fit = True
        self.tally.trainers_flops = "total_flos" if trainer.framework == "transformers" else TRAINER
        self.trained.declared_parameters = self.trained.declared_parameters or trainer.parameters
        for name, value in trainer.hyperparameters.items():
            self.trained.hyperparameters.setdefault(name, value)

    def _fit_end(self, at: float, reason: str | None) -> None:
        self.fits.end(reason, self.steps.done())
        self._loop.in_fit = False
        self.steps.trainer_left()

    def _scope_begin(self, scope: Scope) -> None:
        if isinstance(scope, Stage):
            self.steps.stage = scope
        elif isinstance(scope, Epoch):
            scope.parent = self.steps.stage
            self.epochs.begin(scope)
        else:
            if isinstance(scope, Evaluation):
                self.pauses.close_inferred()
            self._place(scope)
            self.pauses.begin(scope)
            self._choose_ignored()

    def _scope_end(self, scope: Scope, at: float) -> None:
        if isinstance(scope, Stage):
            if scope is self.steps.stage:
                self.steps.end_stage(scope, at)
        elif scope is self.epochs.open:
            self.epochs.close(at)
        elif not isinstance(scope, Epoch):
            self.pauses.end(scope, at)
            self._choose_ignored()
            if isinstance(scope, Evaluation) and self.epochs.open is None:
                self.tally.waiting.append(None)

    def _rollout_begin(self, at: float) -> None:
        if not self._rollouts:
            self._loop.generated = None
        self._rollouts.append(at)
        self._choose_ignored()

    def _rollout_end(self, at: float, generated_tokens: Value | None) -> None:
        if not self._rollouts:  # it began in the run before this one
            return
        start, loop = self._rollouts.pop(), self._loop
        loop.generated = loop.generated if generated_tokens is None else generated_tokens
        if not self._rollouts and not self.pauses.evaluating:
            self.steps.rolled_out(start, at)
            loop.work.generated_tokens = add(loop.work.generated_tokens, loop.generated)
        if not self._rollouts:
            loop.generated = None
        self._choose_ignored()

    def _generated(self, tokens: Value) -> None:
        self._loop.generated = add(self._loop.generated, tokens)

    def _choose_ignored(self) -> None:
        in_block = _IGNORED_IN_ANY_BLOCK if self._rollouts or self.pauses.declared else frozenset()
        self._ignored = _IGNORED_WHILE_EVALUATING if self.pauses.evaluating else in_block

    def _checkpoint(self, checkpoint: Checkpoint) -> None:
        self._place(checkpoint)
        self.pauses.seen(checkpoint)

    def _place(self, pause: Evaluation | Checkpoint) -> None:
        declared = self.pauses.declared
        inside = declared and declared[-1].start <= pause.start
        pause.parent = declared[-1] if inside else self.epochs.at(pause.start) or self.steps.stage
        pause.step_number = (self.steps.start_step or 0) + self.steps.done()

    def _pause_finished(self, pause: Evaluation | Checkpoint, placed: bool) -> None:
        if not placed:
            self._place(pause)
        self.interruptions.add(pause, pause.step_number - (self.steps.start_step or 0))
        self.detectors.stalls.run(self.watchdog.paused, pause)
        self.tally.waiting.append(pause)

    def _scaled_update(self, scale: Value, skipped: Value | None) -> None:
        self.loss_scale = scale
        self.steps.scaled_update(skipped)

    def _gradient_norm(self, norm: Value, scaled: bool) -> None:
        self.gradient_norm, self.learning.script_has_norm = norm, True
        if self._loop.work.gradient_norm is None and curve_names.GRADIENT_NORM not in self.named_by_script:
            self._loop.work.gradient_norm = norm
        if not scaled:  # a scaler expects overflows, and skips those updates
            self._watch("gradient_norm", norm)

    def _phase(self, start: float, end: float, name: str) -> None:
        self._loop.phase(start, end, name)
        self.phase_times.labels.append((start, end, name))

    def _compilation(self, start: float, end: float, phase: str | None) -> None:
        self.phase_times.compiled(start, end, phase)
        self.watchdog.seen_working(start, end)

    def _out_of_memory(
        self, at: float, message: str, memory: facts.Memory | None, parts: facts.MemoryParts | None
    ) -> None:
        self.anomalies.add(OutOfMemory(self.activity(None).step_number, at, message, memory, parts))

    def _counter_move(self, counter: facts.LoopCounter, position: float) -> None:
        steps = self.steps
        done = steps.done()
        in_first_step = not steps.count and bool(done) != bool(self._loop.work.micro_steps and not steps.open_marks)
        self.plans.move(counter, position, done, in_first_step)

    def _log(self, name: str, value: Value, reduction: str | None) -> None:
        if name == "loss":
            if not (self.pauses.evaluating or self._loop.is_evaluating()):
                self.steps.log_loss(value)
                return
            name = "evaluation/loss"
        elif name in curve_names.OWN:
            self.named_by_script.add(name)
            self.learning.script_has_norm |= name == curve_names.GRADIENT_NORM
            self.steps.rate_is_logged = curve_names.LEARNING_RATE in self.named_by_script
        self._add_value(name, name, value, reduction)

    def _scalar(self, name: str, value: Value, reduction: str | None) -> None:
        self._add_value(name, curve_names.of_logged(name), value, reduction)

    def _add_value(self, name: str, curve: str, value: Value, reduction: str | None) -> None:
        self._watch(name, value)
        logged = Logged(name, value, reduction, curve, *self.steps.place_of_a_value())
        if reduction is None or self.pauses.evaluating:
            self.tally.waiting.append(logged)
        else:
            self._loop.when_decided(lambda: self.tally.waiting.append(logged))

    def _watch(self, name: str, value: Value) -> None:
        if self.numerics.watched.include(name):
            self.tally.waiting.append(Watched(name, value, self.steps.latest_number, self.watchdog.last_progress))
