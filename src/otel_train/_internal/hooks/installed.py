"""The probes that an instrumentor and a script's own callback share. Either may be the first to ask for one."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from otel_train._internal.hooks.probe import Probe


class Installed:
    """Holds each probe until it is removed, and nothing at all once the last one is."""

    def __init__(self) -> None:
        self.probes: dict[object, Any] = {}
        # By id. Kept across runs, so that two models that are fitted in turn do not each begin a run every time.
        self.fitted_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, key: object, probe: Probe) -> None:
        """An earlier probe with that key is removed."""
        if key in self.probes:
            self.probes[key].remove()
        self.probes[key] = probe
        probe._undo.append(functools.partial(self._drop, key))

    def remove_all(self) -> None:
        for probe in list(self.probes.values()):
            probe.remove()

    def _drop(self, key: object) -> None:
        del self.probes[key]
        if not self.probes:
            self.fitted_models.clear()


installed = Installed()
