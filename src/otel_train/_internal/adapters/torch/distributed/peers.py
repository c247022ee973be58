"""Times the places where the training thread blocks until other ranks have done their part.

Nearly all of them are `Work.wait`. DDP waits in native code, at the end of a backward pass: see `replicas.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.distributed.replicas import Replicas
from otel_train._internal.adapters.torch.distributed.wait_kinds import waited_in
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.stalls.peer_waits import RENDEZVOUS
from otel_train._internal.hooks.probe import Arguments, Probe
from otel_train._internal.host.job import process_group
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import features


class PeerProbe(Probe):
    name = "watching other ranks"

    def __init__(self, replicas: Replicas) -> None:
        super().__init__()
        self._replicas = replicas

    def install(self) -> None:
        distributed: Any = torch.distributed
        if not (distributed.is_available() and features.is_available(features.PEER_WAITS)):
            self.on = False
            return
        c10d = distributed.distributed_c10d
        self.surround([distributed, c10d], "init_process_group", self._joining)
        self.surround(c10d, "_new_process_group_helper", self._joining)
        self.surround(torch.nn.parallel.DistributedDataParallel, "__init__", self._replicating)
        self.surround(torch.utils.data.DistributedSampler, "__init__", self._sharding_data)
        for name, collective in (
            ("_broadcast_coalesced", "broadcast"),
            ("_verify_params_across_processes", "all_gather"),
        ):
            self.replace(distributed, name, self._timed(getattr(distributed, name), collective))
        self._replace_method(distributed.Work, "wait", self._timed)
        self._replace_method(distributed.ProcessGroup, "monitored_barrier", self._timed)
        for name in "send", "recv":
            self._replace_method(distributed.ProcessGroup, name, self._between_two)
        runs.from_hooks.times_peer_waits = True

    def watch_functional(self, module: ModuleType) -> None:
        """DTensor's collectives, outside compiled code."""
        for name in {"trigger_wait", "wait"} & vars(module.AsyncCollectiveTensor).keys():
            self._replace_method(module.AsyncCollectiveTensor, name, self._timed)

    def remove(self) -> None:
        runs.from_hooks.times_peer_waits = self._replicas.active = False
        super().remove()

    def _replace_method(self, kind: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        stored, wrapper = vars(kind)[name], wrap(getattr(kind, name))
        # pybind11 takes any Python function for an override, and calls it again unless its frame has the method's name.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        setattr(kind, name, dynamo.transparent(wrapper))
        self._undo.append(lambda: setattr(kind, name, stored) if vars(kind).get(name) is wrapper else None)

    def _timed(self, original: Callable[..., Any], collective: str | None = None) -> Any:
        is_tracing = dynamo.is_tracing

        @dynamo.transparent
        @stands_for(original)
        def wait(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not self.on or (thread := local.thread).waiting:
                return original(first, *args, **kwargs)
            start = perf_counter()
            process_group.waits += 1
            try:
                thread.waiting = start, collective
                result = original(first, *args, **kwargs)
                end = perf_counter()
                thread.emit.peer_wait(start, end, thread.phase(), waited_in(first, collective, end - start))
            except BaseException as error:
                wrapping.passing(error)
                raise
            finally:
                thread.waiting = None
            return result

        return wait

    def _between_two(self, original: Callable[..., Any]) -> Any:
        @stands_for(original)
        def transfer(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not dynamo.is_tracing():
                self._replicas.transfers += 1
                with contextlib.suppress(RuntimeError):  # one that was made by hand has no name
                    process_group.with_transfers.add(group.group_name)
                local.thread.emit.point_to_point()
            try:
                return original(group, *args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise

        return transfer

    @contextlib.contextmanager
    def _joining(self, _: Arguments) -> Iterator[None]:
        runs.expect_peers()
        thread, outer = local.thread, local.thread.waiting
        try:
            thread.waiting = outer or (perf_counter(), RENDEZVOUS.name)
            yield
        finally:
            thread.waiting = outer
        thread.emit.alive(perf_counter())

    @contextlib.contextmanager
    def _replicating(self, given: Arguments) -> Iterator[None]:
        runs.expect_training()
        yield
        self._replicas.add_wrapper(given["self"])

    @contextlib.contextmanager
    def _sharding_data(self, given: Arguments) -> Iterator[None]:
        yield
        self._replicas.add_sampler(given["self"])
