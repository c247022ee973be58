"""Ends the run with the right state and flushes it, however the process exits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from otel_train._internal.compat.exits import watch_exit_code, watch_exits
from otel_train._internal.compat.signals import Signals
from otel_train._internal.host import endings
from otel_train._internal.host.endings import Ending
from otel_train._internal.util import background

if TYPE_CHECKING:
    from otel_train._internal.core.run import Run

_PROMPT_STEPS = 2  # a script that stops on a signal finishes its step, and perhaps one more to agree with its ranks


class Exiting:
    def __init__(self, close: Callable[[Ending, bool], None], deliver: Callable[[], None]) -> None:
        """`close` is told whether the process is about to end at once, by a signal or by `os._exit`."""
        self.timeout = 0.0
        self.signals = Signals(self._wait_for_report)
        self._process = endings.ProcessEnding()
        self._close, self._deliver = close, deliver
        self.reset()

    def reset(self) -> None:
        self.fatal_signal: str | None = None
        self.dying = background.Event()  # wakes the background thread, which then calls `report_end`
        self._reported = background.Event()
        self._is_watching = False  # so a forked child that does not train leaves with no work of ours

    def patch(self, exit_called: Callable[[], None]) -> None:
        def note_exit(error: BaseException) -> None:
            self._process.exit_called(error)
            exit_called()

        def report_now(error: BaseException) -> None:
            if self._is_watching:
                exit_called()
                self._close(endings.ending_by(error), True)
                self._deliver()

        watch_exits(note_exit, report_now)
        self.signals.hide_wakeup()

    def watch_ending(self) -> None:
        self._is_watching = True
        self._process.run_began()
        watch_exit_code(self._process.exit_raised)

    def watch_signals(self, timeout: float) -> None:
        self.timeout = timeout
        self.signals.watch()

    def ending(self) -> Ending:
        return self._process.so_far()

    def at_exit(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # the user will not wait for the collector
            self._close(self._process.at_exit(), self.fatal_signal is not None)
            self._deliver()
        self.signals.release()

    def report_end(self, job_has_returned: bool, left_loop: bool) -> None:
        """After a fatal signal. A pool kills its idle workers: if the job had returned, the run was complete."""
        ending = endings.on_main_thread_now()
        if not job_has_returned:  # an exception leaves the loop too
            ending = Ending("interrupted", self.fatal_signal, left_loop=left_loop and ending.state == "completed")
        self._close(self._process.uncaught() or ending, True)
        self.signals.run_closed = True
        self._deliver()
        self._reported.set()

    def settle_state(self, run: Run, ending: Ending, now: float) -> None:
        """A run that stops because the script's own handler took a signal was interrupted, whatever the exit code."""
        received = self.signals.latest()
        if received is None or received.at < run.start or run.state == "interrupted":
            return
        from otel_train._internal.core.plan.forecast import forecast

        plan = forecast(run, now).plan
        completed = run.state == "completed"
        if completed and plan is not None and plan.last_step <= run.steps.number:
            return
        promptly = sum(end > received.at for end in run.steps.latest_ends) <= _PROMPT_STEPS
        stopped_short = ending.error == "SystemExit" or (completed and plan is not None)
        if promptly or (stopped_short and received.name in ("SIGTERM", "SIGINT")):
            run.state, run.error = "interrupted", received.name

    def _wait_for_report(self, name: str) -> None:
        self.fatal_signal = name
        self.dying.set()
        self._reported.wait(self.timeout * 0.95)
