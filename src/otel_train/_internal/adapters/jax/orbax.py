"""Orbax's saves and restores. An asynchronous save ends when its commit does."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core.intervals import Checkpoint
from otel_train._internal.hooks import checkpoint_files
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import features


class _Saving(threading.local):
    latest: tuple[Checkpoint, str | None, threading.Event] | None = None


class OrbaxProbe(FrameworkProbe):
    name = "watching Orbax"

    def install(self) -> None:
        orbax, self._saving = self.module, _Saving()
        self.surround(orbax.Checkpointer, "save", checkpoint_files.at("save", "directory"))
        self.surround(orbax.Checkpointer, "restore", checkpoint_files.at("load", "directory"))
        if not features.is_available(features.ORBAX_ASYNC_SAVES):
            return
        self.surround(orbax.AsyncCheckpointer, "save", self._starting_save)
        manager = sys.modules[orbax.AsyncCheckpointer.__module__]._AsyncManager
        original = manager.start_async_commit

        @stands_for(original)
        def start_async_commit(committing: Any, *args: Any, **kwargs: Any) -> Any:
            if self._saving.latest is not None and "on_commit_callback" in kwargs:
                kwargs["on_commit_callback"] = functools.partial(
                    _commit, kwargs["on_commit_callback"], *self._saving.latest
                )
            return original(committing, *args, **kwargs)

        self.replace(manager, "start_async_commit", start_async_commit)

    @contextlib.contextmanager
    def _starting_save(self, given: Arguments) -> Iterator[None]:
        path, thread = checkpoint_files.path_of(given["directory"]), local.thread
        save, emitted, outside = checkpoint_files.starting("save", path), threading.Event(), thread.inside
        self._saving.latest, thread.inside = (save, path, emitted), "checkpoint"
        try:
            yield
            save.blocked_until = perf_counter()
        except BaseException as error:
            save.end, save.error = perf_counter(), type(error).__name__
            raise
        finally:
            self._saving.latest, thread.inside = None, outside
            runs.emit.checkpoint(save)
            emitted.set()


class SecondApiProbe(FrameworkProbe):
    """The functions of `orbax.checkpoint.v1` that return when they are done."""

    name = "watching Orbax's v1 functions"

    def install(self) -> None:
        for operation in ("save", "load"):
            for name in operation, f"{operation}_pytree", f"{operation}_checkpointables":
                if hasattr(self.module, name):
                    self.surround(self.module, name, functools.partial(_at_first_argument, operation))


def _at_first_argument(operation: str, given: Arguments) -> contextlib.AbstractContextManager[None]:
    first = next(iter(given.values()))
    return checkpoint_files.recorded(operation, first[0] if isinstance(first, tuple) and first else first)


def _commit(commit: Callable[[], None], save: Checkpoint, path: str | None, emitted: threading.Event) -> None:
    try:
        commit()
        checkpoint_files.note_result(save, path, checkpoint_files.size_of(path), is_closed=True)
    except BaseException as error:
        save.error = type(error).__name__
        raise
    finally:
        emitted.wait(1.0)  # a small save may be over before the training thread has emitted its start
        runs.emit.scope_end(save, perf_counter())
