"""What the other hooks call, on the few steps that are looked at."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo
from otel_train._internal.adapters.torch.distributed.replicas import Replicas
from otel_train._internal.adapters.torch.learning import digests, resumes
from otel_train._internal.adapters.torch.learning.names import weights_of
from otel_train._internal.adapters.torch.learning.norms import local_part
from otel_train._internal.adapters.torch.learning.origins import OriginSearch
from otel_train._internal.adapters.torch.learning.updates import Names, UpdateWatch, named
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.optim.registry import (
    BackwardPass,
    OptimizerInfo,
    Optimizers,
    is_an_engines,
    parameters_of,
)
from otel_train._internal.adapters.torch.optim.schedules import ScheduleProbe
from otel_train._internal.core.learning.notes import FirstWeights, Inputs, Start
from otel_train._internal.core.pending import Value, value_of
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import ThreadState, local
from otel_train._internal.schema import features
from otel_train._internal.schema.mistakes import LAYERS
from otel_train._internal.schema.thresholds import FIRST_BATCHES

_MAX_OPTIMIZERS = 8
_DIGESTED_CALLS = _DIGESTED_INPUTS = 8  # for each update, and of each call
_GROWTH = 3.0  # of the loss, for a look off the schedule
_CEILING_DECAY = 0.8  # at each look, so that one lucky batch does not make the next seem high
_HIGH_GAP, _ZERO_GAP = 4, 64  # steps
_EXTRA_LOOKS, _SEARCHES = 12, 8
_RENAMED_AT = frozenset([1, 2, *(4**each for each in range(1, 31))])  # updates, for layers that a model has gained
_NEVER = 2**62


class _Run:
    def __init__(self, thread: ThreadState) -> None:
        settings = thread.runs.settings()
        self.reads_norms, self.inspect_step = LAYERS not in (settings.skip_checks or ()), settings.inspect_step
        self.watches: weakref.WeakKeyDictionary[OptimizerInfo, UpdateWatch] = weakref.WeakKeyDictionary()
        self.optimizers = 0
        self.start: dict[int, Start] = {}  # by optimizer, until its first update is over
        self.names: Names | None = None
        self.named_for: object = None
        self.origins = OriginSearch()
        self.extra_looks, self.searches = float(_EXTRA_LOOKS), _SEARCHES
        self.bad_in = self.zero_in = self.zero_gradient_in = self.clipped_badly_in = -_NEVER  # by the thread's steps
        self.high_in, self.early_clips, self.last_ceiling = -_NEVER, 0, 0.0


class LearningProbe(Probe):
    name = "looking at weights and gradients"

    def __init__(
        self,
        optimizers: Optimizers,
        backward: BackwardPass,
        models: ModelProbe,
        schedules: ScheduleProbe,
        replicas: Replicas,
    ) -> None:
        super().__init__()
        self._optimizers, self._backward, self._models = optimizers, backward, models
        self._schedules, self._replicas = schedules, replicas
        self.ceiling = 0.0  # for a loss above it, or of 0, the hook must call `before_backward`
        self.wants_passes = False  # for any loss
        self.scale_of: Callable[[Any], Value | None] = lambda _: 1.0  # of an optimizer's gradients, at this moment
        self._runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()
        self._files = resumes.LoadedFiles()
        self.on = features.is_available(features.LAYERS)

    def install(self) -> None:
        self._models.on_inputs = self._digest_inputs

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            with tensors.unseen_by_modes(), _unseen_by_profiler(), torch.no_grad():
                yield
        except Exception as error:
            self.wants_passes, self.ceiling = False, math.inf
            self._runs.clear()
            # The script's own next call will raise for a device that has failed.
            if isinstance(error, torch.cuda.OutOfMemoryError) or "CUDA error" in str(error):
                self.on = False
            else:
                self.fail(error)

    def _run(self, thread: ThreadState) -> _Run:
        if (run := self._runs.get(thread.runs.current)) is None:
            run = self._runs[thread.runs.current] = _Run(thread)
        return run

    def optimizer_created(self, thread: ThreadState) -> None:
        if self.on and thread.runs.current.number is None:
            self._models.inputs_wanted = 2 * FIRST_BATCHES * _DIGESTED_CALLS  # it may be one that is never looked at

    @dynamo.hidden
    def loaded(self, contents: object) -> None:
        if self.on and local.thread.runs.current.number is None and not tensors.capturing():
            with self._looking():
                self._files.add(contents)

    def _digest_inputs(self, thread: ThreadState, model: torch.nn.Module, given: list[torch.Tensor]) -> None:
        if self.on and not tensors.capturing() and not torch._C._are_functorch_transforms_active():
            with self._looking():
                data = [each for each in given if each.grad_fn is None and digests.can_digest(each)][:_DIGESTED_INPUTS]
                if data:
                    size, group = sum(each.numel() for each in data), self._replicas.group_of(model)
                    thread.emit.note(Inputs(list(map(digests.digest, data)), size, group))

    def before_backward(self, thread: ThreadState, roots: list[torch.Tensor], loss: Value | None) -> None:
        size = value_of(loss)
        is_usual = size is None or 0 < abs(size) <= self.ceiling
        if not self.on or (is_usual and not self.wants_passes and thread.runs.current in self._runs):
            return
        with self._looking():
            run = self._run(thread)
            if tensors.capturing():
                return
            for watch in run.watches.values():
                if watch.followed is not None:
                    watch.followed.before_backward()
            if thread.steps > run.clipped_badly_in + 2 and run.inspect_step is None:
                run.origins.forget_gradients()
            if self._is_inspected(thread, run):
                self._inspect(thread, run, roots)
            elif size is not None and not math.isfinite(size):
                if all(each.is_cpu for each in roots):
                    self._search(thread, run, roots)
            elif size is not None and not is_usual:
                self._follow_loss(thread, run, abs(size))
            self._ask_for_passes()

    def _is_inspected(self, thread: ThreadState, run: _Run) -> bool:
        if run.inspect_step is None:
            return False
        with thread.runs.caught_up(thread.runs.current) as core:
            number = None if core is None else core.steps.number_under_way
        if number is not None and number > run.inspect_step:
            run.inspect_step = None
            return False
        return number is None or number >= run.inspect_step - 1  # a resumed run's first step has no number yet

    def _inspect(self, thread: ThreadState, run: _Run, roots: list[torch.Tensor]) -> None:
        if all(bool(each.isfinite().all()) for each in roots if tensors.is_readable(each)):
            run.origins.watch_backward(roots, self._names(run, afresh=True).weights)
        else:
            self._search(thread, run, roots)

    def _search(self, thread: ThreadState, run: _Run, roots: list[torch.Tensor]) -> None:
        """Once for each stretch of bad losses."""
        is_new, run.bad_in = thread.steps > run.bad_in + 2, thread.steps
        if is_new and run.searches:
            run.searches -= 1
            updated = [each for known in run.watches if (each := known.reference()) is not None]
            names = self._names(run, afresh=True).weights
            thread.emit.note(run.origins.search(roots, names, self._models.latest_inputs(), updated))

    def _follow_loss(self, thread: ThreadState, run: _Run, size: float) -> None:
        """Looks come closer while the loss grows, to show which layer was first."""
        if 0 < self.ceiling < size < self.ceiling * _GROWTH:
            is_alone, run.high_in = thread.steps > run.high_in + _HIGH_GAP, thread.steps
            if is_alone:  # as a noisy loss often is
                return
        is_news = bool(self.ceiling) if size else thread.steps > run.zero_in + 2
        self.ceiling = max(self.ceiling, size * _GROWTH, run.last_ceiling * _CEILING_DECAY)
        run.zero_in = run.zero_in if size else thread.steps
        if is_news:
            self._look_soon(run)

    def gradient_is_zero(self, thread: ThreadState) -> None:
        """One of them. A look tells whether all are."""
        if self.on and (run := self._runs.get(thread.runs.current)) is not None:
            is_news, run.zero_gradient_in = thread.steps > run.zero_gradient_in + _ZERO_GAP, thread.steps
            if is_news:
                self._look_soon(run)

    def _look_soon(self, run: _Run) -> None:
        if run.extra_looks >= 1:
            run.extra_looks -= 1
            for known, watch in run.watches.items():
                watch.wants_extra = known.is_due = True
                known.next_visit = 0

    def _ask_for_passes(self) -> None:
        runs = list(self._runs.values())
        followed = (watch.followed for run in runs for watch in list(run.watches.values()))
        self.wants_passes = any(run.inspect_step for run in runs) or any(f and not f.is_cleared for f in followed)

    @dynamo.hidden
    def before_clipping(self, parameters: Any, norm: Value | None) -> None:
        is_bad = type(norm) is float and not math.isfinite(norm)
        due = [known for known in list(self._optimizers.known.values()) if known.is_due]
        if not (self.on and (due or is_bad)) or (thread := local.thread).ignored or tensors.capturing():
            return
        with self._looking():
            run = self._run(thread)
            clipped = list(parameters) if type(parameters) in (list, tuple) else None
            if is_bad and clipped and run.searches and thread.steps > run.bad_in + 2:
                run.origins.before_clipping(clipped)
                run.clipped_badly_in = thread.steps
            for known in due:
                optimizer, run.early_clips = known.reference(), run.early_clips + (not known.updates)
                is_idle = not known.updates and run.early_clips > _MAX_OPTIMIZERS**2
                if is_idle or (clipped and set(map(id, clipped)).isdisjoint(map(id, parameters_of(optimizer)))):
                    continue
                if (watch := self._watch_of(run, known, optimizer)) and not self._has_read_gradients(watch):
                    watch.read_gradients(optimizer, self._names(run), self.scale_of(optimizer))

    def _has_read_gradients(self, watch: UpdateWatch) -> bool:
        return watch.reading is not None and watch.read_at > self._backward.began and not watch.is_open

    @dynamo.hidden
    def before_update(self, thread: ThreadState, known: OptimizerInfo, optimizer: Any) -> None:
        """Once the gradients are there."""
        if not self.on or thread.ignored or self._backward.running or tensors.capturing():
            known.is_due = False
            return
        with self._looking():
            run = self._run(thread)
            if (watch := self._watch_of(run, known, optimizer)) is None:
                return
            is_first = watch.scheduled == 1
            names = self._names(run, afresh=known.updates + 1 in _RENAMED_AT)
            if not self._has_read_gradients(watch):
                watch.read_gradients(optimizer, names, self.scale_of(optimizer))
            # The optimizer's state may yet take most of a device's free memory.
            watch.read_weights(known.updates + 1, may_copy=not (is_first and known.places))
            known.next_visit = 0
            if is_first:
                run.start[watch.number] = self._start(known, optimizer)
            if is_first and not watch.number:
                every = [*(each.tensor() for each in names.weights.values()), *parameters_of(optimizer)]
                parts = [part for each in {id(each): each for each in every}.values() if (part := local_part(each))]
                is_sharded = watch.reading is not None and watch.reading.look.is_sharded
                thread.emit.note(FirstWeights(digests.checksums(part for part, _ in parts), is_sharded))

    def _start(self, known: OptimizerInfo, optimizer: Any) -> Start:
        place = known.loaded_at or known.made_at
        location = place.users_line() if place else None
        start = Start(known.had_state, known.loaded_at is not None, known.loaded_rate, location, self._files.count > 0)
        self._schedules.describe_start(optimizer, start)
        # A schedule-free optimizer moves the weights when it is put in training mode.
        if self._files.sketches and not hasattr(type(optimizer), "train"):
            start.weights_match = resumes.WeightsMatch(self._files.sketches, parameters_of(optimizer))
            start.file_has_optimizer = self._files.with_optimizer
        self._files.forget()
        return start

    def after_update(self, thread: ThreadState, known: OptimizerInfo, optimizer: Any) -> None:
        """From `next_visit` on. It is not called again before the update that it names."""
        known.next_visit = _NEVER
        run = self._runs.get(thread.runs.current) if self.on else None
        if run is None or (watch := run.watches.get(known)) is None or run.names is None or tensors.capturing():
            return
        with self._looking():
            if watch.is_open and known.updates >= watch.scheduled:
                run.last_ceiling, self.ceiling = self.ceiling or run.last_ceiling, 0.0  # the next loss sets it
                run.extra_looks = min(_EXTRA_LOOKS, run.extra_looks + 0.5)
            watch.updated(thread.emit, known, optimizer, run.names, run.named_for != self._version())
            if (start := run.start.pop(watch.number, None)) is not None:
                start.keeps_state = resumes.has_state(optimizer)
                thread.emit.note(start)
            coming = known.updates + 1
            known.is_due = watch.wants_extra or coming >= watch.scheduled
            is_early = coming <= 2 * FIRST_BATCHES
            known.next_visit = coming if is_early or known.is_due else watch.next_visit(known.updates)
            if not watch.number:
                self._models.inputs_wanted = _DIGESTED_CALLS * (is_early or not coming & known.updates)
            self._ask_for_passes()

    def _watch_of(self, run: _Run, known: OptimizerInfo, optimizer: Any) -> UpdateWatch | None:
        if known not in run.watches:
            if run.optimizers >= _MAX_OPTIMIZERS or known.host is not None or not _can_be_read(optimizer):
                known.is_due = False
                return None
            made_at = known.made_at.users_line() if known.made_at else None
            run.watches[known] = UpdateWatch(run.optimizers, run.reads_norms, made_at)
            run.optimizers += 1
        return run.watches[known]

    def _version(self) -> object:
        """Changes with a new optimizer, a new group of one, or a new model."""
        groups = [len(getattr(each.reference(), "param_groups", ())) for each in list(self._optimizers.known.values())]
        return self._optimizers.generation, groups, len(self._models.trained_models())

    def _names(self, run: _Run, afresh: bool = False) -> Names:
        """Walking the models costs more than a look does. A script may swap the weights in an optimizer's groups."""
        version = self._version()
        if run.names and version == run.named_for and run.names.optimized >= self._optimizers.optimized_ids():
            run.names = run.names._replace(called=self._models.called_layers())
        else:
            afresh = True
        if run.names is None or afresh:
            known = list(self._optimizers.known.values())
            own = [each for each in known if each.host is None and each.run in (0, local.thread.runs.current.number)]
            held = self._optimizers.optimized_ids(own)
            optimized = self._optimizers.optimized_ids(known).union(run.names.optimized if run.names else ())
            weights = weights_of(self._models.trained_models(), held, may_lack_one=len(own) > 1)
            run.names = named(weights, held, optimized, self._models.called_layers())
            run.named_for = version
        return run.names


@contextlib.contextmanager
def _unseen_by_profiler() -> Iterator[None]:
    """Or the script's own profile would count our operators' FLOPs."""
    if is_profiled := torch._C._autograd._profiler_enabled():
        torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        if is_profiled:
            torch._C._autograd._enable_record_function(True)


def _can_be_read(optimizer: Any) -> bool:
    """Not one that wraps another, nor one over an engine's copies of the weights, whose shards we can't tell."""
    if any(issubclass(type(each), torch.optim.Optimizer) for each in vars(optimizer).values()):
        return False
    held = list(parameters_of(optimizer))
    is_copy = (not isinstance(each, torch.nn.Parameter) or is_an_engines(each) for each in held)
    return bool(held) and not any(is_copy)
