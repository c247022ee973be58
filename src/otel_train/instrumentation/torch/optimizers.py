"""Optimizer updates, which end steps; and new optimizers, which can begin a new run."""

from __future__ import annotations

import functools
import gc
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from otel_train.core import facts
from otel_train.core.subject import MAX_GROUPS
from otel_train.diagnostics import warn_once
from otel_train.instrumentation.patches import Probe
from otel_train.instrumentation.torch import dynamo
from otel_train.instrumentation.torch.training import AUDITED_UPDATES, Known, Training, parameters_of
from otel_train.readings import read, tensors
from otel_train.session import ThreadState, local, session

MAX_INFERRED_RUNS = 50
_HYPERPARAMETERS = ("lr", "momentum", "weight_decay", "betas", "eps")

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerProbe(Probe):
    name = "watching optimizers"

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training
        self._split_at = 0  # the number of the last run that a new optimizer ended
        self._may_split = True

    def install(self) -> None:
        self._undo.append(register_optimizer_step_pre_hook(_untraced(self._before)).remove)
        self._undo.append(register_optimizer_step_post_hook(_untraced(self._after)).remove)
        original = torch.optim.Optimizer.__init__

        @dynamo.transparent
        @functools.wraps(original)
        def construct(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not dynamo.is_tracing():
                self._created(optimizer)

        self.replace(torch.optim.Optimizer, "__init__", construct)
        if "torch._dynamo" in sys.modules:  # making any optimizer imports it
            for found in gc.get_objects():
                if issubclass(type(found), torch.optim.Optimizer):
                    self._training.register(found)

    def known(self, optimizer: torch.optim.Optimizer) -> Known:
        return self._training.optimizers.get(id(optimizer)) or self._training.register(optimizer)

    def report(self, thread: ThreadState, known: Known, optimizer: Any, start: float, end: float) -> None:
        """State an update, real or skipped."""
        training = self._training
        if known.run != session.runs or thread.attention:
            self._attend(thread, known, optimizer)
        rates = [
            rate if type(rate := group.get("lr")) is float else read(rate)
            for group in optimizer.param_groups[:MAX_GROUPS]
        ]
        thread.append((facts.UPDATE, start, end, known.described, len(training.optimizers), rates))
        known.updates += 1
        training.scaled_losses = 0
        if training.audits_left:
            training.audits_left -= 1

    @dynamo.hidden
    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if not self.on:
            return None
        try:
            known = self._training.optimizers.get(id(optimizer)) or self._training.register(optimizer)
            if known.run != session.runs or session.reporting is None:
                self._first_update(known, optimizer)
            known.update_began = perf_counter()
            return self._with_counted_closure(args, kwargs) if kwargs or len(args) > 1 else None
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.hidden
    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.on:
            return
        end = perf_counter()
        try:
            training = self._training
            known = training.optimizers.get(id(optimizer))
            if known is None:
                return
            if training.in_backward and torch._C._current_graph_task_id() != -1:
                training.updated_in_backward = known  # one optimizer for each parameter, stepped by hooks
            elif not tensors.capturing():
                self.report(local.thread, known, optimizer, known.update_began, end)
        except Exception as error:
            self.fail(error)

    def _first_update(self, known: Known, optimizer: Any) -> None:
        if known.run and known.run <= self._split_at:
            self._may_split = False  # the earlier training is going on after all
        if session.reporting is None and not self._training.in_backward:
            if steps := _steps_taken(optimizer):
                session.tell((facts.RESUMED, steps))
            self._attend(local.thread, known, optimizer)

    def _attend(self, thread: ThreadState, known: Known, optimizer: Any) -> None:
        if known.described is None:
            known.described = facts.Optimizer("torch", _hyperparameters(optimizer))
        session.attend(thread, training=True)
        known.run = session.runs

    def _with_counted_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        """L-BFGS evaluates its closure many times on one batch. Only the first gives the loss and samples."""
        by_name = "closure" in kwargs
        closure = kwargs["closure"] if by_name else args[1] if len(args) > 1 else None
        if not isinstance(args[0], torch.optim.LBFGS) or not callable(closure):
            return None
        training, calls = self._training, 0

        @dynamo.transparent
        def counted() -> Any:
            nonlocal calls
            training.repeating, calls = calls > 0, calls + 1
            try:
                return closure()
            finally:
                training.repeating = False

        return (args, {**kwargs, "closure": counted}) if by_name else ((args[0], counted, *args[2:]), kwargs)

    @dynamo.hidden
    def _created(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.on:
            return
        try:
            training = self._training
            inferred = session.reporting is not None and session.options is None
            if inferred and self._may_split and self._is_for_another_model(optimizer):
                if session.runs >= MAX_INFERRED_RUNS:
                    self._may_split = False
                    warn_once(f"after {MAX_INFERRED_RUNS} runs, new models join the last one; mark runs with init()")
                else:
                    self._split_at = session.runs
                    training.trained_models.clear()
                    session.finish(wait=False)
            training.register(optimizer)
            if any(isinstance(each, torch.nn.Parameter) for each in parameters_of(optimizer)):
                training.generation += 1
            if session.reporting is None:
                training.audits_left = AUDITED_UPDATES
        except Exception as error:
            self.fail(error)

    def _is_for_another_model(self, optimizer: torch.optim.Optimizer) -> bool:
        training = self._training
        # An optimizer over plain tensors is an inner loop, such as an adversarial attack.
        new = {id(p) for p in parameters_of(optimizer) if isinstance(p, torch.nn.Parameter) and p.requires_grad}
        if not new or local.thread is not session.owner or local.thread.inside:
            return False
        current = training.optimized_ids([k for k in list(training.optimizers.values()) if k.run == session.runs])
        for model in list(training.trained_models.values()):
            current.update(map(id, model.parameters()))
        return new.isdisjoint(current)


def _untraced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """In a compiled region the hook runs outside the graph, which built-in optimizers break anyway."""

    @dynamo.transparent
    def call(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not dynamo.is_tracing():
            return hook(optimizer, args, kwargs)
        if dynamo.may_break_graph():
            return outside_graph(optimizer, args, kwargs)
        return None

    outside_graph = torch._compile._disable_dynamo(lambda *arguments: hook(*arguments))
    return call


def _steps_taken(optimizer: Any) -> int | None:
    """From restored state. L-BFGS and SGD keep no such count, and one on a device would need a sync."""
    steps = [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)]
    on_host = [step for step in steps if isinstance(step, int | float) or getattr(step, "is_cpu", False)]
    most = max((value for value in map(read, on_host) if isinstance(value, float)), default=math.nan)
    return int(most) if 0 <= most < 2**53 else None


def _hyperparameters(optimizer: Any) -> dict[str, facts.Attribute]:
    found: dict[str, facts.Attribute] = {"name": type(optimizer).__name__}
    for name in _HYPERPARAMETERS:
        value = getattr(optimizer, "defaults", {}).get(name)
        if isinstance(value, int | float):
            found[name] = float(value)
        elif isinstance(value, tuple | list) and all(isinstance(item, float) for item in value):
            found[name] = str(list(value))
    return found
