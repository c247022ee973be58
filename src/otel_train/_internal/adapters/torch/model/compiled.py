"""Reports when each graph of `torch.compile` runs. The wrapper goes around the compiled code, never into it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.fixed_work import graph_digest
from otel_train._internal.adapters.torch.flops import operators
from otel_train._internal.adapters.torch.flops.cache import Entry, FlopCache
from otel_train._internal.adapters.torch.flops.count import Count
from otel_train._internal.adapters.torch.flops.graphs import Graph
from otel_train._internal.adapters.torch.flops.supervisor import Supervisor
from otel_train._internal.adapters.torch.flops.watch import UNWATCHABLE_RELEASE, OperatorWatch, can_watch
from otel_train._internal.adapters.torch.model.calls import ModelProbe
from otel_train._internal.adapters.torch.model.info import MAX_SHAPES, described_call, model_numbers
from otel_train._internal.adapters.torch.optim.registry import BackwardPass, Optimizers
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.compat.wrappers import behind_wrappers, skipped_by_warnings, stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features

_TAKE_GRADIENTS = "grad", "_autograd_grad"
_STEP_IS_COMPILED = (
    "the whole step is one compiled graph, so neither its updates nor a NaN can be seen. "
    "Put @otel_train.traced_step on the compiled function"
)


class _Compiled:
    def __init__(self, module: torch.fx.GraphModule, generation: int, supervisor: Supervisor) -> None:
        self.graph = Graph(module)
        on_gpu = torch.cuda.is_initialized()
        self.digest = graph_digest(module) if on_gpu and self.graph.grad and not self.graph.unknown else None
        self.number = next(model_numbers)
        self.generation = generation
        self.flop_cache = FlopCache(supervisor)
        self.entries: dict[tuple[int, ...], Entry] = {}
        self.counts: dict[tuple[int, ...], Count] = {}


class _Compiling(threading.local):
    latest: tuple[int, _Compiled] | None = None  # with the id of the output graph that it came from


class CompiledProbe(Probe):
    name = "watching compiled graphs"

    def __init__(
        self,
        optimizers: Optimizers,
        backward: BackwardPass,
        models: ModelProbe,
        supervisor: Supervisor,
        timer: PhaseTimer,
    ) -> None:
        super().__init__()
        self._optimizers, self._backward, self._models = optimizers, backward, models
        self._supervisor, self._timer = supervisor, timer
        self._compiling = _Compiling()

    def install(self) -> None:
        """There is nothing to wrap until the script imports Dynamo."""

    def watch_dynamo(self, module: ModuleType) -> None:
        if not features.is_available(features.COMPILED_GRAPHS):
            return
        self._models.expect_compiled_graphs()
        output_graph, compiling = module.OutputGraph, self._compiling
        compile_graph, install = output_graph.call_user_compiler, output_graph.install_global_unsafe

        @stands_for(compile_graph)
        def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            compiled = self._read(graph) if self.on and not output.export else None
            result = compile_graph(output, graph, *args, **kwargs)
            compiling.latest = None if compiled is None else (id(output), compiled)
            return result

        @stands_for(install)
        def install_global_unsafe(output: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
            if (latest := compiling.latest) and latest[0] == id(output) and name.startswith("__compiled_fn"):
                value, compiling.latest = self._reporting(value, latest[1]), None
            return install(output, name, value, *args, **kwargs)

        self.replace(output_graph, "call_user_compiler", call_user_compiler)
        self.replace(output_graph, "install_global_unsafe", install_global_unsafe)

    def watch_rules(self, module: ModuleType) -> None:
        """`torch.compile` treats PyTorch's own functions specially, by their file. Let it see past our wrappers."""
        if not features.is_available(features.COMPILED_WRAPPERS):
            return
        check = module.check

        @stands_for(check)
        def check_original(function: Any, *args: Any, **kwargs: Any) -> Any:
            return check(behind_wrappers(function), *args, **kwargs)

        self.replace(module, "check", check_original)

    def _read(self, graph: torch.fx.GraphModule) -> _Compiled | None:
        try:
            began = thread_time()
            compiled = _Compiled(graph, self._optimizers.generation, self._supervisor)
            if any(getattr(node.target, "__name__", None) in _TAKE_GRADIENTS for node in graph.graph.nodes):
                runs.from_hooks.unseen_steps = _STEP_IS_COMPILED
            self._supervisor.charge(thread_time() - began)
            return compiled
        except Exception as error:
            self.fail(error)
            return None

    def _reporting(self, function: Callable[..., Any], compiled: _Compiled) -> Callable[..., Any]:
        watching, graph = operators.watching, compiled.graph
        if compiled.digest is not None:
            function = self._timed(function, compiled)

        @dynamo.transparent
        @skipped_by_warnings
        def run_graph(*args: Any, **kwargs: Any) -> Any:
            watch, thread = watching.observer, local.thread
            if not self.on or (watch is None and (thread.inside or self._backward.running)):
                try:
                    return function(*args, **kwargs)
                except BaseException as error:
                    wrapping.passing(error)
                    raise
            # With neither gradients nor weights it is not a model, but a loss or an optimizer's own arithmetic.
            is_model = graph.has_weights or graph.grad or (graph.unknown and torch.is_grad_enabled())
            if watch is None and is_model and self._timer.on:
                self._timer.mark("forward")
            first_node, start = operators.next_node(), perf_counter()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise
            if watch is not None or is_model:
                self._ran(compiled, args, thread, first_node, start, perf_counter())
                if watch is None and self._timer.on:
                    self._timer.mark("other")
            elif self._supervisor.audits:
                self._exempt(thread, first_node)
            return result

        return run_graph

    def _timed(self, function: Callable[..., Any], compiled: _Compiled) -> Callable[..., Any]:
        fixed_work = self._timer.fixed_work

        def shapes_of(args: tuple[Any, ...]) -> object:
            return compiled.digest, compiled.graph.sizes(args)

        @dynamo.transparent
        @skipped_by_warnings
        def run_timed(*args: Any, **kwargs: Any) -> Any:
            if fixed_work.device is None or self._backward.running or not self.on:
                return function(*args, **kwargs)
            stretch = fixed_work.begin("graph", shapes_of, args)
            result = function(*args, **kwargs)
            fixed_work.end(stretch)
            return result

        return run_timed

    @dynamo.hidden
    def _exempt(self, thread: ThreadState, first_node: int) -> None:
        """A compiled loss leaves the same kind of autograd node as a compiled model, and must not fail an audit."""
        self._supervisor.exempt(thread, first_node)

    @dynamo.private
    def _ran(
        self, compiled: _Compiled, args: tuple[Any, ...], thread: ThreadState, first_node: int, start: float, end: float
    ) -> None:
        try:
            sizes = compiled.graph.sizes(args)
            if isinstance(watch := operators.watching.observer, OperatorWatch):
                watch.add_compiled(self._count(compiled, sizes), first_node)
                return
            supervisor = self._supervisor
            call = self._entry(compiled, sizes, args).call
            if runs.current.number is None:
                supervisor.restart_checks()
            if call.grad and (supervisor.checking or thread in supervisor.audits) and can_watch():
                supervisor.audit_for(thread).cover(first_node, expected=False)
            thread.emit.forward(start, end, call, None, self._backward.is_repeat)
            if thread.must_check_in:
                runs.check_in(thread)
        except Exception as error:
            self.fail(error)

    def _entry(self, compiled: _Compiled, sizes: tuple[int, ...], args: tuple[Any, ...]) -> Entry:
        """A graph that runs outside any model call is reported as a model call itself."""
        optimizers, graph = self._optimizers, compiled.graph
        grad = graph.grad or bool(graph.unknown and torch.is_grad_enabled())
        if compiled.generation != optimizers.generation or len(compiled.entries) >= MAX_SHAPES:
            compiled.generation, compiled.entries = optimizers.generation, {}
        if (entry := compiled.entries.get(sizes)) is None:
            parameters = [each for each in args if isinstance(each, torch.nn.Parameter)]
            call = described_call(compiled.number, grad, grad, parameters, optimizers.optimized_among)
            entry = compiled.entries[sizes] = Entry(call, None, sizes)
        if not entry.settled and compiled.flop_cache.wants_count(entry):
            count = self._count(compiled, sizes)
            compiled.flop_cache.add(entry, count)
            call, entry.settled = entry.call, True
            call.flops, call.why_no_flops = count.value, count.unknown
            call.compute_type, call.forward_flops = count.compute_type, count.forward.total()
        return entry

    def _count(self, compiled: _Compiled, sizes: tuple[int, ...]) -> Count:
        if (count := compiled.counts.get(sizes)) is None:
            began = thread_time()
            if can_watch():
                count = compiled.graph.count(sizes)
            else:
                count = Count()
                count.unknown, count.closed = UNWATCHABLE_RELEASE, True
            if len(compiled.counts) < MAX_SHAPES:
                compiled.counts[sizes] = count
            self._supervisor.charge(thread_time() - began, compiled.graph.grad)
        return count
