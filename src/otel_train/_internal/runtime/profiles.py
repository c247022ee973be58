"""Joins a run to its profiling. Imported only where that is asked for."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from time import perf_counter
from typing import Any

from otel_train._internal.compat.signals import Signals
from otel_train._internal.profiling.director import Director
from otel_train._internal.profiling.reading import Reading
from otel_train._internal.profiling.schedule import Schedule, Window
from otel_train._internal.runtime.control import RunControl
from otel_train._internal.runtime.live_run import LiveRun
from otel_train._internal.runtime.reporting import Reporting
from otel_train._internal.schema import catalog
from otel_train._internal.sinks.points import Attributes, known
from otel_train._internal.sinks.record.file import make_folder
from otel_train._internal.sinks.sink import Event
from otel_train._internal.util.diagnostics import printable, say, warn_once
from otel_train._internal.util.redaction import redacted_path


def director_of(control: RunControl, run: LiveRun, theirs: Any, signals: Signals) -> Director:
    reporting = run.reporting
    assert reporting is not None
    schedule = Schedule(run.core.tally.settings, reporting.rank)
    for name in schedule.signals:
        if not signals.take_as_request(name, schedule.heard_signal):
            warn_once(
                f"{name} can't trigger a profile: the script handles it itself, or does not train on its main thread"
            )
    return Director(_ProfiledRun(control, run, reporting), schedule, reporting.folder, reporting.rank, theirs)


class _ProfiledRun:
    def __init__(self, control: RunControl, run: LiveRun, reporting: Reporting) -> None:
        self._caught_up, self._reporting = functools.partial(control.caught_up, run), reporting

    def position(self) -> tuple[int, float] | None:
        with self._caught_up() as run:
            if run is None or (done := run.steps.number_under_way - 1) == (run.steps.start_step or 0):
                return None
            return done, run.tally.typical_duration

    def profiling(self, path: Path | None) -> None:
        if path is not None:
            with contextlib.suppress(OSError):  # the save will say why
                make_folder(path.parent)
        with self._caught_up() as run:
            if run is not None:
                run.steps.profile = _shown(path) if path else None
                run.watchdog.restart_timer(perf_counter())  # starting and stopping can take seconds

    def profiled(self, path: Path, window: Window, shows: Reading | None) -> None:
        shown = _shown(path)
        steps = (
            f"step {window.first:,}" if window.first == window.last else f"steps {window.first:,} to {window.last:,}"
        )
        text = f"profiled {steps} on rank {self._reporting.rank}"
        with self._caught_up() as run:
            if run is not None:
                attributes = {
                    catalog.PROFILE_PATH: shown,
                    catalog.PROFILE_TRIGGER: window.trigger,
                    **_attributes(shows),
                }
                event = Event(catalog.PROFILE_EVENT, perf_counter(), window.first, "INFO", text, attributes)
                self._reporting.post_event(event)
        say(f"{text}: {shown}")


def _attributes(shows: Reading | None) -> Attributes:
    if shows is None:
        return {}
    operators = {catalog.filled(catalog.PROFILE_OPERATOR, name): round(part, 4) for name, part in shows.operators}
    syncs = {catalog.filled(catalog.PROFILE_SYNCS, name): count for name, count in (shows.syncs or {}).items()}
    return known({**operators, catalog.PROFILE_IDLE: shows.device_idle, **syncs})


def _shown(path: Path) -> str:
    return printable(redacted_path(str(path)), 1024)
