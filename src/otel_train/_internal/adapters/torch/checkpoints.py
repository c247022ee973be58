"""Saves and loads through `torch.save`, safetensors and `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import itertools
import math
import os
import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.optim.registry import Optimizers, parameters_of
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.stacks import is_in_a_handler
from otel_train._internal.readers import tensors
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import features
from otel_train._internal.util import stored

_Locate = Callable[[dict[str, Any]], Any]  # finds the path or the file among a call's arguments
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_LARGE = 1e4  # a weight beyond it may be what makes the next loss overflow
_MAX_DEPTH, _MAX_ITEMS = 4, 200
_WEIGHT = re.compile(r"(^|\.)(weight|bias)(_\w+)?$")
_FEW = 2**18  # so many weights take less time to look at than any save does


class _Transfer:
    """One save or load."""

    def __init__(self, operation: str, path: str | None, file: Any) -> None:
        self.path, self.file = path, file
        self.position = _position(file)
        self.checkpoint = checkpoint_files.starting(operation, path)

    def measure(self) -> None:
        checkpoint_files.note_result(self.checkpoint, self.path, self._size(), is_closed=self.file is None)

    def _size(self) -> int | None:
        if self.file is None or self.checkpoint.operation == "load":
            return checkpoint_files.size_of(self.path)
        position = _position(self.file)  # the file may not be flushed yet
        return None if position is None or self.position is None else position - self.position


class CheckpointProbe(Probe):
    name = "watching checkpoints"

    def __init__(self, optimizers: Optimizers, on_load: Callable[[object], None]) -> None:
        super().__init__()
        self._on_load = on_load
        self._optimizers, self._hand = optimizers, optimizers.by_hand

    def install(self) -> None:
        runs.from_hooks.weights_are_finite = functools.partial(weights_are_finite, self._optimizers)
        self._undo.append(lambda: setattr(runs.from_hooks, "weights_are_finite", None))
        for operation in ("save", "load"):
            self._watch([torch, torch.serialization], operation, operation, lambda given: given["f"])

    def watch_safetensors(self, module: ModuleType) -> None:
        self._watch([module], "save_file", "save", lambda given: given["filename"])
        self._watch([module], "load_file", "load", lambda given: given["filename"])

    def watch_distributed(self, package: ModuleType) -> None:
        for name in ("save", "async_save", "save_state_dict"):
            self._watch([package, package.state_dict_saver], name, "save", _distributed_folder)
        for name in ("load", "load_state_dict"):
            self._watch([package, package.state_dict_loader], name, "load", _distributed_folder)

    def _watch(self, modules: list[Any], name: str, operation: str, locate: _Locate) -> None:
        original = getattr(modules[0], name, None)
        # Only the data loader's hooks can tell a dataset's own loads from a checkpoint's.
        if original is None or (operation == "load" and features.missing_name(features.BATCHES)):
            return
        signature = inspect.signature(original)

        @dynamo.transparent
        @stands_for(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return original(*args, **kwargs)
            seen = self._before(sys._getframe(1), signature, args, kwargs, operation, locate)
            if seen is None:
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    wrapping.passing(error)
                    raise
            if name == "async_save":
                checkpoint_files.in_background.add(seen.checkpoint)
            thread = local.thread
            interrupted = thread.inside
            try:
                thread.inside, thread.saving = "checkpoint", thread.saving + 1
                result = original(*args, **kwargs)
            except BaseException as error:
                self._after(seen, None, None, type(error).__name__)
                wrapping.passing(error)
                raise
            finally:
                thread.inside, thread.saving = interrupted, thread.saving - 1
            # A folder of shards is what the script resumes from, whatever its keys are called.
            moved = None if locate is _distributed_folder else result if operation == "load" else _saved(args, kwargs)
            self._after(seen, moved, result if name == "async_save" else None, None)
            return result

        self.replace(modules, name, wrapper)

    @dynamo.hidden
    def _before(
        self,
        caller: FrameType,
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operation: str,
        locate: _Locate,
    ) -> _Transfer | None:
        # A dataset that loads its samples is no checkpoint, and neither are PyTorch's own caches and shards.
        if not self.on or str(caller.f_globals.get("__name__")).startswith("torch."):
            return None
        if local.thread.inside and not (operation == "save" and is_in_a_handler(caller)):
            return None
        if checkpoint_files.is_part_of_another():
            return None
        if self._hand.weights and not local.thread.inside:
            self._hand.look()
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None
        try:
            target = locate(given)
            path = checkpoint_files.path_of(target)
            if target is None or path is not None:
                return _Transfer(operation, path, None)
            # A memory buffer has no name. A remote file has a path.
            held = stored.attributes(target)
            name = target.name if type(target) in _FILES else held.get("name")
            path = checkpoint_files.path_of(held.get("path")) or checkpoint_files.path_of(name)
            if path is None and not (type(name) is int and os.path.isfile(name)):
                return None
            return _Transfer(operation, path, target)
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.hidden
    def _after(self, seen: _Transfer, moved: object, pending: Any, error: str | None) -> None:
        try:
            checkpoint = seen.checkpoint
            checkpoint.error = error
            checkpoint.holds_weights = None if error else True if moved is None else holds_weights(moved)
            checkpoint_files.end_with(checkpoint, getattr(pending, "upload_completion", pending), seen.measure)
            if checkpoint.operation == "load" and not error:
                self._on_load(moved)
        except Exception as failure:
            self.fail(failure)


@dynamo.transparent
def _saved(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[0] if args else kwargs.get("obj", kwargs.get("tensors"))


def _distributed_folder(given: dict[str, Any]) -> str | None:
    storage = given.get("storage_writer") or given.get("storage_reader")
    return checkpoint_files.path_of(given.get("checkpoint_id") or stored.attributes(storage).get("path"))


def _position(file: Any) -> int | None:
    file = stored.attributes(file).get("file", file)  # `tempfile` wraps its own
    if issubclass(type(file), io.IOBase):
        with contextlib.suppress(Exception):  # a pipe, say
            return int(file.tell())
    return None


@dynamo.hidden
def weights_are_finite(optimizers: Optimizers, saved_bytes: int) -> bool | None:
    """None where that can't be told cheaply: on a device, in shards, or for a file too small to hold them."""
    weights = [each for known in optimizers.of_run(runs.current.number) for each in parameters_of(known.reference())]
    with tensors.unseen_by_modes(), torch.no_grad():
        if not all(map(_is_readable, weights)) or not 0 < sum(map(torch.numel, weights)) <= max(saved_bytes, _FEW):
            return None
        try:
            extremes = [float(bound) for each in weights if each.numel() for bound in torch.aminmax(each)]
        except RuntimeError:  # a type with no such kernel
            return None
    if any(map(math.isnan, extremes)):
        return False
    return True if max(map(abs, extremes)) < _LARGE else None


def _is_readable(weight: torch.Tensor) -> bool:
    return tensors.is_readable(weight) and weight.is_cpu and weight.is_floating_point()


def holds_weights(saved: object) -> bool | None:
    """True for a model or its state dict, also inside something else. False where it can't have any."""
    level, is_doubtful = [saved], False
    for _ in range(_MAX_DEPTH):
        inside: list[object] = []
        for each in level[:_MAX_ITEMS]:
            if issubclass(type(each), torch.nn.Module) or _is_a_state_dict(table := stored.table(each)):
                return True
            if table is not None and dict.__contains__(table, "param_groups"):  # an optimizer's
                continue
            if (items := stored.sequence(each) if table is None else iter(dict.values(table))) is not None:
                inside += itertools.islice(items, _MAX_ITEMS)
            elif not (each is None or issubclass(type(each), str | int | float)):
                is_doubtful = True
        level, is_doubtful = inside, is_doubtful or len(level) > _MAX_ITEMS
    return None if is_doubtful or level else False


def _is_a_state_dict(table: dict[Any, Any] | None) -> bool:
    if table is None:
        return False
    items = itertools.islice(dict.items(table), _MAX_ITEMS)
    names = [name for name, value in items if type(name) is str and issubclass(type(value), torch.Tensor)]
    return bool(names) and ("_metadata" in stored.attributes(table) or any(map(_WEIGHT.search, names)))
