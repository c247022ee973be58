"""What a run says on stderr: its anomalies, warnings about its settings, and its summary."""

from __future__ import annotations

import os
import shlex

from otel_train._internal.core.figures.rates import WINDOW_STEPS
from otel_train._internal.core.figures.snapshot import Figures, Health
from otel_train._internal.core.health.anomalies import MemoryGrowth, NonFinite, Stall
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.schema import catalog, mistakes
from otel_train._internal.schema.settings import DEFAULT_DIR, Settings, variable
from otel_train._internal.schema.thresholds import WARM_UP_STEPS
from otel_train._internal.sinks.record.file import RecordFile, folder_name
from otel_train._internal.sinks.sink import Event, Update
from otel_train._internal.sinks.summary import summary
from otel_train._internal.sinks.thinning import is_quiet
from otel_train._internal.util.diagnostics import printable, say, warn_once
from otel_train._internal.util.wording import duration

_FIRST_WRITE_SECONDS = 0.2
_UNMATCHED_SECONDS = 1800.0  # an evaluation's values are not logged at once


class Console:
    name = "the summary"

    def __init__(self, identity: Identity, settings: Settings, record: RecordFile | None) -> None:
        self._identity, self._settings, self._record = identity, settings, record

    def write(self, update: Update) -> None:
        identity, figures = self._identity, update.figures
        for event in update.events:
            if event.name == catalog.PEER_WAIT_EVENT:
                say(event.text)
            elif event.name == catalog.MISTAKE_EVENT and self._speaks_of(event):
                off = f"{variable('skip_checks')}={event.attributes[catalog.MISTAKE_KIND]}"
                say(printable(f"{event.text} If that is meant, set {off}", 2000))
        for anomaly in update.announced:
            if isinstance(anomaly, Stall):
                say("\n".join(filter(None, [anomaly.describe(identity.rank), anomaly.stack])))
            elif isinstance(anomaly, NonFinite) and self._settings.on_nonfinite != "raise":
                warn_once(anomaly.describe(identity.rank), key=f"{identity.run_id} {anomaly.name}")
            elif isinstance(anomaly, MemoryGrowth):
                say(anomaly.describe(identity.rank))
        if figures is None or identity.rank:
            return
        if update.end is None:
            _warn_of_time_limit(figures)
        if update.end is not None or figures.elapsed > _UNMATCHED_SECONDS:
            _warn_of_unmatched_patterns(figures.health)
        if update.end is not None and self._settings.summary:
            say(summary(identity.name, figures, self._report_command(), identity.world_size))

    def _speaks_of(self, mistake: Event) -> bool:
        """A big job's ranks mostly make the same mistakes. Of those that share their batches, only one is told."""
        is_duplicate = mistakes.SAME_ON_RANKS.advice in mistake.text
        return is_duplicate or not is_quiet(self._identity.rank, self._identity.world_size)

    def _report_command(self) -> str | None:
        settings, record = self._settings, self._record
        patience = min(_FIRST_WRITE_SECONDS, settings.exit_timeout / 5)
        if record is None or not record.closed or record.has_failed(patience):
            return None
        name = folder_name(self._identity.run_id)
        run = name if settings.dir == DEFAULT_DIR else shlex.quote(os.path.join(settings.dir, name))
        return f"otel-train report {printable(run, 1024)}"


def _warn_of_time_limit(figures: Figures) -> None:
    needed, left = figures.remaining_time, figures.time_to_limit
    if needed is not None and left is not None and needed > left and figures.steps >= WARM_UP_STEPS + WINDOW_STEPS:
        warn_once(
            f"the run needs about {duration(needed)} more to reach step {figures.planned_steps:,}, "
            f"but the Slurm job ends in {duration(left)}",
            key="time limit",
        )


def _warn_of_unmatched_patterns(health: Health) -> None:
    if unmatched := ", ".join(map(repr, health.unmatched_patterns)):
        warn_once(
            f"{variable('watch')} names {unmatched}, which no value has matched so far; "
            f"the names logged are: {', '.join(health.logged_names) or 'none'}",
            key=f"watch {unmatched}",
        )
