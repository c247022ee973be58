"""Optimizer updates, which end steps; and new optimizers, which can begin a new run."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from otel_train._internal.adapters.torch import devices, dynamo, wrapping
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.learning.probe import LearningProbe
from otel_train._internal.adapters.torch.learning.resumes import has_state
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.model.parameters import sizes
from otel_train._internal.adapters.torch.optim.newcomers import Newcomers
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, OptimizerInfo, Optimizers, parameters_of
from otel_train._internal.adapters.torch.optim.schedules import ScheduleProbe
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.compat.wrappers import skipped_by_warnings
from otel_train._internal.core import facts
from otel_train._internal.core.facts import Attribute
from otel_train._internal.core.inferences import sites
from otel_train._internal.core.pending import Value, value_of
from otel_train._internal.core.steps.trained import MAX_GROUPS
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.loops.site import LoopSite
from otel_train._internal.readers import read, tensors
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.util.own_time import spent

_UPDATES_BETWEEN_LOOKS = 13, 61  # at first, and later. A prime meets every step of a short cycle
_EARLY_UPDATES, _LATER_WEIGHING = 256, 4096
_FEW_VALUES = 2**16
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_NAMES = ("lr", "momentum", "weight_decay", "betas", "eps")


class CapturedUpdate(NamedTuple):
    known: OptimizerInfo
    rates: list[Any]  # a graph keeps a number as it was, and reads a tensor afresh


class OptimizerProbe(Probe):
    name = "watching optimizers"

    def __init__(
        self,
        optimizers: Optimizers,
        backward: BackwardPass,
        models: ModelProbe,
        schedules: ScheduleProbe,
        supervisor: Supervisor,
        timer: PhaseTimer,
        learning: LearningProbe,
    ) -> None:
        super().__init__()
        self._optimizers, self._backward, self._learning = optimizers, backward, learning
        self._schedules, self._supervisor, self._timer = schedules, supervisor, timer
        self.deferred: OptimizerInfo | None = None  # it stepped inside the backward pass: call `report_deferred`
        self._newcomers = Newcomers(optimizers, backward, models)

    def install(self) -> None:
        is_tracing, may_break_graph, optimizers = dynamo.is_tracing, dynamo.may_break_graph, self._optimizers.known
        timer = self._timer

        # In a compiled region the hooks run outside the graph, which PyTorch's optimizers break anyway.
        @dynamo.transparent
        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool = False) -> Any:
            if is_tracing():
                return before_untraced(optimizer, args, kwargs, True) if may_break_graph() else None
            known, changed = optimizers.get(id(optimizer)), None
            if known is None or known.run != local.thread.runs.current.number or known.is_due or known.repeats_closure:
                changed = self._before(optimizer, args, kwargs, is_compiled or dynamo.is_on())
            else:
                known.update_began = perf_counter()
            if timer.on and not self._backward.running:
                timer.mark("optimizer")
                timer.after_backward = "optimizer" if timer.timing else "other"
                timer.fixed_work.begin_update(optimizer, args, kwargs)
            return changed

        @dynamo.transparent
        def after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not is_tracing():
                self.report(optimizer, None, perf_counter())
            elif may_break_graph():
                after_untraced(optimizer, args, kwargs)

        before_untraced, after_untraced = dynamo.untraced(before), dynamo.untraced(after)
        self._undo.append(register_optimizer_step_pre_hook(before).remove)
        self._undo.append(register_optimizer_step_post_hook(after).remove)
        for name, then in ("__init__", self._created), ("load_state_dict", self._restored):
            self.replace(torch.optim.Optimizer, name, wrapping.followed_by(getattr(torch.optim.Optimizer, name), then))
        if "torch._dynamo" in sys.modules:  # making any optimizer imports it
            for found in gc.get_objects():
                if issubclass(type(found), torch.optim.Optimizer):
                    self._optimizers.register(found)

    def report_replayed(self, update: CapturedUpdate, at: float) -> None:
        if (optimizer := update.known.reference()) is not None:
            self.report(optimizer, at, at, update.rates)

    @dynamo.hidden
    def report(self, optimizer: Any, start: float | None, end: float, rates: list[Any] | None = None) -> None:
        """Emit an update, real or skipped by a scaler. With no `start`, it began at the optimizer's pre-hook."""
        if not self.on:
            return
        try:
            optimizers = self._optimizers
            known = optimizers.known.get(id(optimizer)) or optimizers.register(optimizer)
            if self._backward.running and self._backward.is_on_this_thread():
                self.deferred = known  # one optimizer for each parameter, stepped by hooks
                return
            if (known.places or known.described is None) and tensors.capturing():
                if tensors.capture.kept is not None:
                    rates = [group.get("lr") for group in optimizer.param_groups[:MAX_GROUPS]]
                    local.thread.emit.put((CapturedUpdate, CapturedUpdate(known, rates)))
                return
            thread = local.thread
            if (
                (described := known.described) is None
                or thread.must_check_in
                or known.run != thread.runs.current.number
            ):
                if self._is_no_step(thread, known, end):
                    return
                described = self._check_in(thread, known, optimizer)
            run = thread.runs.current
            if thread.wants_site:
                thread.note_site()
            groups, began = optimizer.param_groups, start or known.update_began or end
            first = groups[0]["params"] if groups else ()
            if (not first or id(first[0]) != known.first_parameter) and self._is_later_part(known, optimizer):
                thread.emit.phase(began, end, "optimizer")
                return
            # One rate that has not changed is the usual case, and needs no new list.
            if rates is not None:
                known.rates = [read(rate) for rate in rates] or [None]
            elif len(groups) != 1 or groups[0].get("lr") is not known.rates[0] or len(known.rates) != 1:
                known.rates = [read(group.get("lr")) for group in groups[:MAX_GROUPS]] or [None]
                if known.rates[0] == 0 and _only_makes_state(optimizer, follows_backward=True):
                    known.rates = [None]  # plain SGD never has any state, so this comes before each save
                    return
            known.updates += began >= known.updated_at  # a subclass's `step` may call its parent's
            known.updated_at, known.first_of_later_part = end, 0
            known.updates_to_look -= 1
            if known.updates_to_look <= 0 and start is None:
                self._look_now_and_then(thread, known, described, optimizer)
            if known.places:
                self._timer.updated(thread, known.places, optimizers.updates_in_step)
            if known.updates >= known.next_visit:
                self._learning.after_update(thread, known, optimizer)
            if run.before_update is not None:
                run.before_update(thread.emit)
            thread.emit.update(began, end, described, len(optimizers.known), known.rates)
            thread.steps += 1
            supervisor = self._supervisor
            supervisor.updates += 1
            if supervisor.updates >= supervisor.next_review:
                supervisor.review(optimizers.updates_in_step)
            spent.seconds += perf_counter() - end
            if run.profiling is not None:
                self._timer.set_listener(run.profiling.phase)
                run.profiling.step_ended(1, in_update=True)
        except Exception as error:
            self.fail(error)

    def _look_now_and_then(
        self, thread: ThreadState, known: OptimizerInfo, described: facts.Optimizer, optimizer: Any
    ) -> None:
        if _look_for_gradients(thread, known, described, optimizer):
            self._learning.gradient_is_zero(thread)
        if known.updates >= known.next_weighing or known.updates == 1:
            # The second time, any other optimizer has its state too.
            known.next_weighing = 2 if known.updates == 1 else max(_LATER_WEIGHING, 4 * known.updates)
            thread.emit.memory_parts(runs.from_hooks.memory_parts())

    def _is_no_step(self, thread: ThreadState, known: OptimizerInfo, end: float) -> bool:
        if known.is_making_state:
            known.is_making_state, known.idle_updates = False, known.idle_updates + 1
            return True
        if known.host is not None:
            thread.emit.update_aside(end)
        return known.host is not None

    def report_deferred(self) -> None:
        known, self.deferred = self.deferred, None
        if known is not None and (optimizer := known.reference()) is not None:
            now = perf_counter()
            self.report(optimizer, now, now)

    def _is_later_part(self, known: OptimizerInfo, optimizer: Any) -> bool:
        """Whether it was called again after the same backward pass, for other parameters, as DeepSpeed does."""
        first = id(next(parameters_of(optimizer), None))
        if self._backward.began < known.updated_at and first not in (
            known.first_parameter,
            known.first_of_later_part,
        ):
            known.first_of_later_part = first
            return True
        known.first_parameter = first
        return False

    @dynamo.hidden
    def _before(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> _Arguments | None:
        if not self.on:
            return None
        try:
            known = self._optimizers.known.get(id(optimizer)) or self._optimizers.register(optimizer)
            if known.run != runs.current.number:
                self._first_update(local.thread, known, optimizer)
            is_due = known.is_due and not known.is_making_state
            closure = kwargs["closure"] if "closure" in kwargs else args[1] if len(args) > 1 else None
            if is_compiled and callable(closure):  # with another closure it would be compiled again
                is_due = known.is_due = False
            if is_due and not callable(closure):
                self._look(known, optimizer)
            known.update_began = perf_counter()
            if not (callable(closure) and (is_due or known.repeats_closure)):
                return None
            closure = self._watched(closure, known, is_due)
            return (
                (args, {**kwargs, "closure": closure})
                if "closure" in kwargs
                else ((args[0], closure, *args[2:]), kwargs)
            )
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.private
    def _first_update(self, thread: ThreadState, known: OptimizerInfo, optimizer: Any) -> None:
        """Or one that turns out to be no step."""
        backward = self._backward
        has_seen_a_pass = backward.began > known.created or tensors.capturing()
        known.is_due, known.updates = True, 0
        known.is_making_state = _only_makes_state(optimizer, has_seen_a_pass)
        if known.is_making_state or self._newcomers.is_aside(thread, known):
            return
        if not has_seen_a_pass and backward.look_further is not None:
            backward.look_further()
        if runs.enabled and not backward.is_on_this_thread():
            self._newcomers.first_update(thread, known, optimizer)
            tensors.collect()
            counts, known.restored_steps = [*_step_counts(optimizer), *known.restored_steps], []
            if (steps := (_most(counts) or 0) - known.idle_updates) > 0:
                runs.emit.resumed(steps, "optimizer")
            known.had_state = _has_trained(known, optimizer, counts)
            self._check_in(thread, known, optimizer)
            self._schedules.report_start(optimizer)

    @dynamo.private
    def _restored(self, optimizer: torch.optim.Optimizer, _: Any) -> None:
        """A fused optimizer keeps its step count on the device. Copy it now, so that the first update has it."""
        try:
            if self.on and (known := self._optimizers.known.get(id(optimizer))) is not None:
                known.restored_steps = _step_counts(optimizer, on_device=1)
                if _most(known.restored_steps) != known.idle_updates:  # else it was given its own state back
                    known.idle_updates = 0
                # With no `initial_lr`, the loaded rate is wherever a schedule by hand had got to.
                is_kept = all("initial_lr" in group for group in optimizer.param_groups)
                rates = (
                    {}
                    if is_kept
                    else {name: rate for name, rate in known.hyperparameters.items() if name.endswith("lr")}
                )
                known.hyperparameters, known.groups = hyperparameters_of(optimizer) | rates, len(optimizer.param_groups)
                steps = None if known.idle_updates else _most(known.restored_steps)
                known.loaded_at = LoopSite()
                known.loaded_rate = _loaded_rate(known, optimizer)
                if runs.current.number is None and steps is not None:
                    runs.emit.restored(steps)
        except Exception as error:
            self.fail(error)

    def _check_in(self, thread: ThreadState, known: OptimizerInfo, optimizer: Any) -> facts.Optimizer:
        if known.described is None:
            with tensors.unseen_by_modes():
                places = {each.device for each in parameters_of(optimizer)}
                own = [
                    each for each in parameters_of(optimizer) if type(each) is torch.nn.Parameter and each.requires_grad
                ]
                # As it was made, unless it has gained groups: a warm-up by hand has changed the rate by now.
                if len(optimizer.param_groups) > known.groups:
                    known.hyperparameters = hyperparameters_of(optimizer)
                where, held = devices.describe(places), sizes(own) or {}
            known.described = facts.Optimizer("torch", known.created, where, known.hyperparameters, parameters=held)
            known.described.location = LoopSite().users_line()
            known.places = devices.accelerators_among(places)
        runs.check_in(thread, training=True)
        known.run = runs.started
        return known.described

    @dynamo.private
    def _look(self, known: OptimizerInfo, optimizer: Any) -> None:
        began = perf_counter()
        self._learning.before_update(local.thread, known, optimizer)
        spent.seconds += perf_counter() - began

    def _watched(self, closure: Callable[[], Any], known: OptimizerInfo, is_due: bool) -> Callable[[], Any]:
        """The gradients are there only after it. L-BFGS calls it many times, and only the first gives the loss."""
        backward, calls = self._backward, 0

        @dynamo.transparent
        @skipped_by_warnings
        def watched() -> Any:
            nonlocal calls
            backward.is_repeat, calls = calls > 0 and known.repeats_closure, calls + 1
            try:
                result = closure()
            finally:
                backward.is_repeat = False
            if is_due and calls == 1 and not dynamo.is_tracing():
                self._look(known, known.reference())
            return result

        return watched

    @dynamo.private
    def _created(self, optimizer: torch.optim.Optimizer, _: Any) -> None:
        if not self.on:
            return
        try:
            optimizers = self._optimizers
            optimizers.by_hand.stop_looking()
            known = self._newcomers.created(local.thread, optimizer)
            known.created, known.groups = perf_counter(), len(optimizer.param_groups)
            known.hyperparameters = hyperparameters_of(optimizer)
            runs.expect_training()
            self._learning.optimizer_created(local.thread)
            if any(isinstance(each, torch.nn.Parameter) for each in parameters_of(optimizer)):
                optimizers.changed()
        except Exception as error:
            self.fail(error)


@dynamo.private
def _look_for_gradients(thread: ThreadState, known: OptimizerInfo, described: facts.Optimizer, optimizer: Any) -> bool:
    """Whether the last one is seen to be zero. Only PyTorch's own optimizers are known to leave `.grad` in place."""
    step = type(optimizer).step
    is_stock = str(getattr(step, "__module__", "")).startswith("torch.optim.") and not vars(optimizer).get(
        "_optimizer_step_post_hooks"
    )
    # From the end, since a frozen body comes before its head.
    held = (each for group in reversed(optimizer.param_groups) for each in reversed(group["params"]))
    last = next((each.grad for each in held if each.grad is not None), None)
    has_any = not is_stock or last is not None
    known.updates_to_look = _UPDATES_BETWEEN_LOOKS[known.updates > _EARLY_UPDATES] if has_any else 1
    if not (has_any and known.has_gradients):
        thread.emit.gradients(described, has_any)
    known.has_gradients = has_any
    if last is None or not (tensors.is_readable(last) and last.is_cpu) or tensors.dispatch_modes():
        return False
    return last.numel() <= _FEW_VALUES and not last.any()


def _has_trained(known: OptimizerInfo, optimizer: Any, counts: list[Value | None]) -> bool:
    """Adagrad's state is there from the start, with a count of 0. A count still on a device is taken on trust."""
    if not counts or None in map(value_of, counts):
        return has_state(optimizer) and not known.idle_updates
    return (_most(counts) or 0) > known.idle_updates


def _loaded_rate(known: OptimizerInfo, optimizer: Any) -> float | None:
    """None unless it is from an earlier run: Accelerate gives a new optimizer its own state back."""
    is_earlier = optimizer.param_groups and _has_trained(known, optimizer, known.restored_steps)
    return value_of(read(optimizer.param_groups[0].get("lr"))) if is_earlier else None


def _step_counts(optimizer: Any, on_device: int = 0) -> list[Value | None]:
    """The counts in its state that are on the host, or else `on_device` of the others. SGD and L-BFGS keep none."""
    steps = [state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state]
    on_host = [step for step in steps if getattr(step, "is_cpu", True)]
    return [read(step) for step in on_host or steps[:on_device]]


@dynamo.private
def _only_makes_state(optimizer: Any, follows_backward: bool) -> bool:
    rates = (_rate_on_host(group.get("lr")) for group in optimizer.param_groups)
    return not optimizer.state and sites.only_makes_state(rates, follows_backward, LoopSite().functions())


def _rate_on_host(rate: Any) -> float | None:
    """One on a device can't be read in time, and is taken for the 0 that it would be in such an update."""
    return value_of(read(rate)) if getattr(rate, "is_cpu", True) else 0.0


def _most(counts: list[Value | None]) -> int | None:
    most = max((count for count in map(value_of, counts) if count is not None), default=math.nan)
    return int(most) if 1 <= most < 2**53 else None


def hyperparameters_of(optimizer: Any) -> dict[str, Attribute]:
    """Those of the group with the most weights. Where groups differ, each one's own too."""
    found: dict[str, Attribute] = {"name": type(optimizer).__name__}
    groups = sorted(enumerate(optimizer.param_groups), key=lambda each: -_size(each[1]))
    for name in _NAMES:
        values = {
            index: _shown(group.get("initial_lr" if name == "lr" and "initial_lr" in group else name))
            for index, group in groups
        }
        known = {index: value for index, value in values.items() if value is not None}
        if groups and groups[0][0] in known:
            found[name] = known[groups[0][0]]
        if len(set(known.values())) > 1:
            found.update({f"group.{index}.{name}": known[index] for index in sorted(known) if index < MAX_GROUPS})
    return found


def _size(group: dict[str, Any]) -> int:
    return sum(each.numel() for each in group["params"] if not torch.nn.parameter.is_lazy(each))


def _shown(value: Any) -> Attribute | None:
    if isinstance(value, int | float):
        return float(value)
    is_floats = isinstance(value, tuple | list) and all(isinstance(item, float) for item in value)
    return str(list(value)) if is_floats else None
