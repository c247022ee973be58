"""Begins and ends captures between steps, and steps a profiler that the script has handed over."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from otel_train._internal.profiling.reading import Reading
from otel_train._internal.profiling.schedule import MICRO_STEP_PHASES, Schedule, Window
from otel_train._internal.schema import features
from otel_train._internal.schema.settings import variable
from otel_train._internal.util.diagnostics import described, fault, warn_once

if TYPE_CHECKING:
    from otel_train._internal.profiling.capture import Capture

_LEAST_TIME_LIMIT_SECONDS = 30.0
_TIME_LIMIT_FACTOR = 5.0


class ProfiledRun(Protocol):
    """What a director needs of its run."""

    def position(self) -> tuple[int, float] | None:
        """The last whole step's number, and a typical step's seconds. None before the first, or while locked."""

    def profiling(self, path: Path | None) -> None:
        """The steps from here on are in that trace, or in none."""

    def profiled(self, path: Path, window: Window, shows: Reading | None) -> None: ...


class Director:
    def __init__(self, run: ProfiledRun, schedule: Schedule, folder: Path | None, rank: int, theirs: Any) -> None:
        """`theirs` is the profiler that the script gave to `init`, or None."""
        self.schedule = schedule
        self._run, self._folder, self._rank, self._theirs = run, folder, rank, theirs
        self._their_step: object = None
        self._on = True
        self._done = -1
        self._steps_to_skip = 0.0  # that may pass before we must ask the run for its step number
        self._usual_seconds = self._deadline = 0.0
        self._between_steps = False  # a step has ended, and `_next_step` has yet to be called
        self._capturing: tuple[Capture, Window, Path] | None = None

    def step_ended(self, count: int, in_update: bool) -> None:
        """Also called for a part of a step, such as the first of two optimizers' updates."""
        self._steps_to_skip -= count
        if self._on and (self._steps_to_skip <= 0 or self.schedule.requested):
            with self._guarded():
                if (position := self._run.position()) is not None and position[0] != self._done:
                    self._reached(*position, in_update)

    def phase(self, name: str) -> None:
        if self._between_steps or self._capturing:
            with self._guarded():
                if self._between_steps and name in MICRO_STEP_PHASES:
                    self._next_step()
                # The loop may be over, and a trace of all that follows would fill the memory.
                if self._capturing and name != "other" and perf_counter() > self._deadline:
                    self._end()
                if self._capturing:
                    self._capturing[0].phase(name)

    def close(self) -> None:
        """A capture that another thread began can't be ended here, and goes on to its time limit."""
        self._on = self._between_steps = False
        self._end_if_here()

    def _reached(self, done: int, usual_seconds: float, in_update: bool) -> None:
        # Act now, unless a hook will mark the start of the next step.
        now = not in_update or self._between_steps
        self._done, self._usual_seconds = done, usual_seconds
        self._step_their_profiler()
        self._steps_to_skip = 0 if self._capturing or self._theirs else self.schedule.steps_until_next(done)
        self._between_steps = bool(
            self._capturing or self.schedule.requested or self.schedule.steps_until_next(done) <= 0
        )
        # PyTorch puts a label of its own around an update, so ours must not begin or end inside one.
        if self._between_steps and now:
            self._next_step()

    def _step_their_profiler(self) -> None:
        if (theirs := self._theirs) is None:
            return
        try:
            if self._their_step not in (None, getattr(theirs, "step_num", None)):
                self._theirs = None
                warn_once("the script steps its profiler itself, so it is no longer stepped for it")
                return
            theirs.step()
            self._their_step = getattr(theirs, "step_num", None)
        except Exception as error:
            self._theirs = None
            warn_once(f"the profiler given to init() is no longer stepped: it raised {described(error)}")

    def _next_step(self) -> None:
        self._between_steps = False
        if self._capturing and self._done >= self._capturing[1].last:
            self._end()
        if not self._capturing and (window := self.schedule.due(self._done)):
            self._begin(window)
        if self._capturing:
            self._capturing[0].begin_step(self._done + 1)

    def _begin(self, window: Window) -> None:
        if self._folder is None or "torch" not in sys.modules:
            lacking = f"{variable('dir')} is none" if self._folder is None else "the script does not use PyTorch"
            warn_once(f"no profile is taken, since {lacking}")
            return
        from otel_train._internal.profiling.capture import Capture, another_profiler_is_on

        if not features.is_available(features.PROFILES):
            return
        if another_profiler_is_on():
            warn_once(f"no profile is taken at step {window.first:,}: the script's own profiler is at work", "theirs")
            return
        stems = (f"profile-rank{self._rank}-step{window.first}{f'.{take}' * (take > 1)}" for take in itertools.count(1))
        path = next(path for stem in stems if not (path := self._folder / f"{stem}.json").exists())
        self._capturing, self._steps_to_skip = (Capture(self._end_if_here), window, path), 0
        expected = (window.last - window.first + 1) * self._usual_seconds
        self._deadline = perf_counter() + max(_LEAST_TIME_LIMIT_SECONDS, _TIME_LIMIT_FACTOR * expected)
        self._run.profiling(path)

    def _end_if_here(self) -> None:
        if self._capturing and self._capturing[0].thread == threading.get_ident():
            with self._guarded():
                self._end()

    def _end(self) -> None:
        assert self._capturing
        (capture, window, path), self._capturing = self._capturing, None
        try:
            capture.end()
            capture.save(path)
            window = window._replace(last=max(window.first, min(window.last, self._done)))
            self._run.profiled(path, window, capture.read(path))
        except OSError as error:
            warn_once(f"the profile can't be written to {path}: {error.strerror}", key="profile")
        finally:
            self._run.profiling(None)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            taking, self._capturing, self._on, self._between_steps = self._capturing, None, False, False
            with contextlib.suppress(Exception):
                if taking:
                    taking[0].end()
            fault("profiling", error)
