"""What the background thread does for the process's run, twice a second."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from otel_train._internal.host.endings import Ending
from otel_train._internal.host.job import process_group
from otel_train._internal.runtime.lifecycle import Runs
from otel_train._internal.schema.settings import HUNG_EXIT_CODE, sdk_disabled
from otel_train._internal.schema.thresholds import STALL_LONG_SECONDS
from otel_train._internal.util import background, diagnostics

if TYPE_CHECKING:
    from otel_train._internal.schema.record_format import OrderToEnd

_ROUNDING_SECONDS = 1.0  # by which the record's idle time may be ahead of ours
_LONGEST_EXIT_SECONDS = 15.0  # whatever another machine's clock says


@contextlib.contextmanager
def _or_fault(part: str) -> Iterator[None]:
    """For work outside the core's lock, whose failure must not end the background thread."""
    try:
        yield
    except Exception as error:
        diagnostics.fault(part, error)


class WatchedRuns(Runs):
    _refused_order: OrderToEnd | None = None

    def tick(self) -> None:
        try:
            self._tick()
        except Exception as error:  # the thread must live on, to report a signal
            self._give_up(error)

    def has_hung(self) -> bool:
        """By this rank's own watchdog, whatever its record says. Any thread may ask, and no lock is taken."""
        run = self._made_run
        if not self.enabled or self._queue or run is None or (limit := run.tally.settings.end_hung_after) is None:
            return False
        return perf_counter() - run.watchdog.last_progress >= limit - _ROUNDING_SECONDS

    def _tick(self) -> None:
        if not self.enabled:
            return
        if self.reporting is not None:
            self._tick_active_run()
        elif self._start.is_watched:
            self._tick_slow_start()
        elif self._expecting:
            self._watch_first_step()
        self._outbox.send()
        reporting = self.reporting or self._start.reporting
        if reporting and reporting.record and (order := reporting.record.order_to_end) and order != self._refused_order:
            if self.has_hung():
                self._end_hung_job(order, reporting.rank)
            self._refused_order = order

    def _end_hung_job(self, order: OrderToEnd, rank: int) -> None:
        """The training thread is stuck, so no exit handler could run."""
        try:
            # Whose fault it was is the report's to say, from what each rank was doing.
            self._close(Ending("failed", "HungJob", HUNG_EXIT_CODE, by_peer=True), None, process_exits=True)
            diagnostics.say(diagnostics.printable(f"rank {rank} exits with {HUNG_EXIT_CODE}: {order.reason}", 600))
            self.flushing.shut_down()
            background.sleep(min(max(0.0, order.exit_at - time.time()), _LONGEST_EXIT_SECONDS))
        finally:
            os._exit(HUNG_EXIT_CODE)

    def _tick_active_run(self) -> None:
        if (watcher := self._made_watcher) is not None:
            with _or_fault("reading the host"):
                watcher.read_delays(self.training_thread)
                watcher.read_memory()
            with self._guarded() as free:
                if free:
                    watcher.apply_readings(perf_counter())
        self._take_most_facts()
        self.training_thread.must_check_in = self._wants_site = True
        with self._lock:
            # With its process group still there, other ranks may be waiting for this one.
            if self._advance() and self.options is None and not self._has_peers():
                self._end_run(Ending(), device_wait=None, process_exits=False)

    def _has_peers(self) -> bool:
        return process_group.exists() and self.reporting is not None and self.reporting.world_size > 1

    def _advance(self) -> bool:
        """Bring the active run up to date. True once the script has been out of its loop for the idle timeout."""
        with self._guarded() as free:
            if free and self.reporting is not None:
                run, now = self._run, self._look_at_thread()
                self.reporting.post_intervals()
                self.reporting.post_figures(perf_counter())
                if self.profiling is not None:
                    self.profiling.schedule.look(run.tally.totals, now)
                return run.watchdog.left_loop and now - run.watchdog.last_progress > run.tally.settings.idle_timeout
        return False

    def _watch_first_step(self) -> None:
        """At a prompt, or after a first run, only a hang inside a hook is a stall: nothing may be about to train."""
        with self._guarded() as free:
            if not free or self.reporting is not None:
                return
            if not self.training_thread.inside:
                self._run.watchdog.restart_timer(perf_counter())
                return
            self._look_at_thread()
            if self._run.watchdog.stall is not None:
                self._activate(self.training_thread)

    def _tick_slow_start(self) -> None:
        start, thread = self._start, self.training_thread
        if self._made_watcher is not None:
            with _or_fault("reading the host"):
                self._made_watcher.read_delays(thread)
        with self._guarded() as free:
            if not free or self.reporting is not None or start is not self._start:
                return
            run, now = self._run, self._look_at_thread(judge=start.is_training)
            if start.is_training and start.reporting is None and run.watchdog.standstill is not None:
                self._report_slow_start(now)
            if start.has_lapsed(run, now):
                start.withdraw(None)
            elif start.reporting is not None:
                patience = run.tally.settings.first_step_timeout or STALL_LONG_SECONDS
                if now - run.watchdog.last_progress > patience:  # until then, its peers may just be starting late
                    start.reporting.export_slow_start(self.flushing.exports, self._given_providers(), now)
                start.reporting.post_figures(now)
        with _or_fault("watching the start"):
            start.look_for_signs(run, thread)

    def _report_slow_start(self, now: float) -> None:
        from otel_train._internal.host.job.identity import is_settled
        from otel_train._internal.runtime.reporting import Reporting

        if sdk_disabled(os.environ):
            return
        start, identity = self._start, self._identify("slow")
        if identity.world_size == 1 or identity.run_id != start.own_id:  # or no report could join it to its peers'
            start.reporting = Reporting(self._run, identity, self._outbox, now)
            providers = self._given_providers() if is_settled() else None
            start.reporting.open_provisional_sinks(self.flushing.exports, providers, now)
            self.flushing.expect(self._run.tally.settings.exit_timeout)

    def _look_at_thread(self, judge: bool = True) -> float:
        """Take the facts so far, and see what the training thread is doing. Gives the time."""
        thread = self.training_thread
        waiting, now = thread.waiting, perf_counter()
        self._take_facts()
        if self.times_peer_waits:
            self._watcher.look_at_peers(thread, waiting, now)
        if self.reporting is not None:
            self._run.tick(now)
        if judge:
            self._watcher.look_for_stall(thread, now)
        else:
            self._run.watchdog.stand_by()
        return now
