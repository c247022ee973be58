"""Epochs, as the script declares them or as its passes over the training data show them."""

from __future__ import annotations

from collections.abc import Callable

from otel_train._internal.core.facts import Pass
from otel_train._internal.core.intervals import Epoch, Interval
from otel_train._internal.core.plan.counters import EpochSpan


class Epochs:
    """An inferred epoch stays open until the next begins, so values logged after its loop still belong to it."""

    def __init__(self, finished: Callable[[Epoch], None], steps_done: Callable[[], int]) -> None:
        self.count = 0
        self.open: Epoch | None = None
        self.lead: Pass | None = None  # of several loaders in use together, the one that makes epochs
        self.declared = False
        self._finished = finished
        self._steps_done = steps_done
        self._previous_end = 0.0
        self._first_step = self._latest_step = self._used_batches = 0
        self._latest_lead: Pass | None = None
        self._steps_before_latest = 0
        self._loader_steps: int | None = None
        self._last_length: tuple[int, int] | None = None  # the latest loader that ran out, and its batches

    def begin(self, epoch: Epoch) -> None:
        self.close(epoch.start)
        self.declared, self._latest_lead = True, None
        self._open(epoch)

    def trains_on(self, data: Pass, not_before: float) -> None:
        lead = self.lead
        # `next(iter(loader))` is dropped before its batch is used, and is no pass over the data.
        if self.declared or (data.end is not None and not data.exhausted):
            return
        if lead is not None and (lead.start > data.start or (lead.end is None and not data.follows(lead))):
            return
        start = max(data.start if data.since is None else data.since, not_before)
        self.close(start)
        self._open(Epoch(max(start, self._previous_end)))
        self.lead = self._latest_lead = data
        self._first_step = self._latest_step = self._steps_done()

    def updated(self, epoch: Interval | None, end: float) -> None:
        if self.open is not None and epoch is self.open:
            self.open.end = end
            if (lead := self.lead) is not None:
                self._latest_step, self._used_batches = self._steps_done(), lead.fetches - len(lead.batches)

    def span(self) -> EpochSpan | None:
        """Where the latest pass will end, going by its length and the batches that its steps have taken."""
        lead, steps = self._latest_lead, self._latest_step - self._first_step
        if lead is None or steps <= 0 or not self._used_batches or self._steps_done() > self._latest_step + 1:
            return None
        length = lead.length
        if length is None and self._last_length is not None and self._last_length[0] == lead.loader:
            length = self._last_length[1]
        if length is None or length < lead.fetches:
            return None
        return EpochSpan(self._first_step, length * steps / self._used_batches, length)

    def loader_steps(self) -> int | None:
        if (span := self.span()) is not None:
            self._loader_steps = span.last_step - span.first_step
        return self._loader_steps

    def usual_steps(self, whole_loader: bool, measured_only: bool) -> float | None:
        """Of an epoch: the mean of those that are over, or else what the loader's length gives."""
        by_loader = self.loader_steps()
        by_loader = None if measured_only else by_loader
        if self.count < 2 or whole_loader:  # after a resume, the first may have been only a part
            return by_loader
        return self._steps_before_latest / (self.count - 1) or None

    def at(self, time: float) -> Epoch | None:
        """The open epoch, if it was still going on then."""
        epoch, lead = self.open, self.lead
        if epoch is None or time < epoch.start:
            return None
        return epoch if lead is None or lead.end is None or time < lead.end else None

    def close(self, now: float) -> None:
        """End the open epoch. Its `end` holds that of its last step until then."""
        epoch, lead = self.open, self.lead
        if epoch is None:
            return
        if lead is None:
            epoch.end = now
        elif lead.end is not None:
            epoch.end = max(epoch.end, min(lead.end, now))
            self._last_length = (lead.loader, lead.fetches) if lead.exhausted else None
        epoch.end = self._previous_end = max(epoch.end, epoch.start)
        self.open = self.lead = None
        self._finished(epoch)

    def _open(self, epoch: Epoch) -> None:
        self.count += 1
        self._steps_before_latest = self._steps_done()
        epoch.number = self.count
        self.open = epoch
