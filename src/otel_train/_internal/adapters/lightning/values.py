"""What a module has given to `self.log`."""

from __future__ import annotations

import weakref
from typing import Any

from otel_train.adapter import log


class LoggedValues:
    """Lightning keeps each until the next, and the last epoch's validation loss is not that of this step."""

    def __init__(self) -> None:
        self._reported: dict[str, Any] = {}  # a tensor weakly, since it may have a graph

    def report(self, trainer: Any) -> None:
        new = {}
        # `trainer.callback_metrics` would compute them again, with a wait for the device and perhaps a collective.
        for name, value in trainer._logger_connector._callback_metrics.items():
            before = self._reported.get(name)
            if value is not (before() if type(before) is weakref.ref else before):
                new[name] = value
                self._reported[name] = weakref.ref(value) if type(value).__weakrefoffset__ else value
        if new:
            log(new)
