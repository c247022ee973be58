"""What the runs of one process share: providers, instruments, Prometheus endpoints, and records still being written."""

from __future__ import annotations

import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_train._internal.compat import greenlets, sdk
from otel_train._internal.schema.settings import Settings, variable
from otel_train._internal.sinks.otel import providers
from otel_train._internal.sinks.otel.delivery import Delivery
from otel_train._internal.sinks.otel.metrics import Instruments
from otel_train._internal.sinks.otel.providers import Providers
from otel_train._internal.sinks.record.file import RecordFile
from otel_train._internal.util import background
from otel_train._internal.util.diagnostics import warn_once

if TYPE_CHECKING:
    from otel_train._internal.sinks.otel.prometheus import Endpoint

_LEAST_RECORD_WAIT_SECONDS = 0.05


class Exports:
    def __init__(self) -> None:
        self.delivery = Delivery()
        self._own_providers: dict[str, Any] = {}  # by signal
        self._instruments: weakref.WeakKeyDictionary[Any, Instruments] = weakref.WeakKeyDictionary()
        self._endpoints: dict[tuple[str, int], Endpoint] = {}
        self._records: list[RecordFile] = []
        self._supervisors: dict[Path, background.Event] = {}  # set once it has posted the run's end, or is not ours

    def adopt(self, given: tuple[Any, Any, Any]) -> Providers:
        """The providers for the next run, made safe to use beside a training."""
        greenlets.prepare_hubs()
        chosen = providers.choose(Providers(*given), self._own_providers)
        if any(chosen):
            sdk.isolate_random()
            sdk.condense_export_errors()
            self.delivery.adopt(chosen)
        return chosen

    def meters(self, provider: Any, settings: Settings, local_rank: int) -> list[Instruments | Endpoint]:
        """Where a run's metrics go: to the provider if there is one, and to an endpoint if a port is set."""
        meters: list[Instruments | Endpoint] = []
        if provider:
            if provider not in self._instruments:
                self._instruments[provider] = Instruments(provider)
            meters.append(self._instruments[provider])
        if settings.prometheus_port is not None:
            from otel_train._internal.sinks.otel.prometheus import open_endpoint

            address = settings.prometheus_host, settings.prometheus_port + local_rank
            if endpoint := self._endpoints.get(address) or open_endpoint(*address):
                self._endpoints[address] = endpoint
                meters.append(endpoint)
        return meters

    def open_record(self, folder: Path, run_id: str, rank: int, starting: bool) -> RecordFile:
        record = RecordFile(folder, run_id, rank, starting)
        self._records = [*(each for each in self._records if not each.ended.is_set()), record]
        return record

    def supervise(self, settings: Settings, folder: Path | None, rank: int) -> None:
        if settings.webhook_url is None and settings.end_hung_after is None:
            return
        if folder is None:
            warn_once(
                f"{variable('webhook_url')} and {variable('end_hung_after')} need a record: set {variable('dir')}"
            )
            return
        from otel_train._internal.supervisor import launch

        self._supervisors = {path: posted for path, posted in self._supervisors.items() if not posted.is_set()}
        if folder not in self._supervisors:
            self._supervisors[folder] = launch.start(settings, folder, rank)

    def wait_for_flush(self, seconds: float) -> None:
        """While export is failing, the script is not kept waiting for it."""
        deadline = time.monotonic() + seconds
        self.delivery.wait(seconds, give_up=sdk.export_is_failing)
        self._wait_for_records(deadline)

    def shut_down(self, seconds: float) -> None:
        began = time.monotonic()
        greenlets.park_hubs_at_exit()
        self.delivery.flush(closing=True)
        if not self.delivery.wait(seconds, give_up=sdk.there_is_no_collector):
            warn_once(f"the collector did not take the last telemetry within {variable('exit_timeout')}", key="export")
        for endpoint in self._endpoints.values():
            endpoint.wait_for_last_scrape(began, began + seconds)
        self._wait_for_records(began + seconds)
        for posted in self._supervisors.values():  # a scheduler may kill whatever outlives the job
            posted.wait(began + seconds - time.monotonic())

    def release(self) -> bool:
        """Stop exporting finished runs' last values. Does nothing and gives False while an export runs or fails."""
        if self.delivery.busy or sdk.export_is_failing():
            return False
        self._clear_instruments()
        return True

    def forget_after_fork(self) -> None:
        """The SDK restarts its export threads in a forked child, which would send the parent's data again."""
        self.delivery, self._records, self._supervisors = Delivery(), [], {}
        self._clear_instruments()
        while self._endpoints:  # a loader's worker must not hold the port once its parent is gone
            self._endpoints.popitem()[1].server.socket.close()

    def _clear_instruments(self) -> None:
        for instruments in list(self._instruments.values()):
            instruments.clear()

    def _wait_for_records(self, deadline: float) -> None:
        deadline = max(deadline, time.monotonic() + _LEAST_RECORD_WAIT_SECONDS)
        for record in self._records:
            if record.closed:
                record.ended.wait(max(0.0, deadline - time.monotonic()))
