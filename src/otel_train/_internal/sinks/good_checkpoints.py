"""Looks on the disk for the checkpoint that a non-finite event is to name."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

from otel_train._internal.core.health.anomalies import NonFinite
from otel_train._internal.core.saves.files import SavedFiles
from otel_train._internal.sinks.sink import Update
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted_path


class GoodCheckpoints:
    """It comes before the sinks that report. At the end it looks again, for the summary."""

    name = "finding the last good checkpoint"

    def write(self, update: Update) -> None:
        at_end = update.figures.health.first_anomalies if update.end and update.figures else ()
        for anomaly in *update.announced, *at_end:
            if isinstance(anomaly, NonFinite):
                find_last_good(anomaly)


def find_last_good(found: NonFinite) -> None:
    working_folder, saves, found.last_good = None, list(found.saves.copy()), None
    with contextlib.suppress(OSError):  # it is gone
        working_folder = Path.cwd()
    files = SavedFiles(working_folder)
    for save in reversed(found.good_saves):
        later = saves[saves.index(save) + 1 :] if save in saves else saves
        if (path := files.place_of(save, later)) is not None or save.path is None:
            shown = path if path is None or path == save.path else printable(redacted_path(path), 1024)
            found.last_good = dataclasses.replace(save, path=shown)
            break
    found.none_is_left = bool(saves) and found.last_good is None
