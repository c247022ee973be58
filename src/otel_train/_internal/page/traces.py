"""A job's curves and marks as the points that `scripts/drawing.js` draws, on each of the three x axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_train._internal.core.figures.curves import ALWAYS_KEPT
from otel_train._internal.records.compact import Array
from otel_train._internal.records.curves import Curve
from otel_train._internal.records.job.attempts import Attempt, Job

AXES = "steps", "tokens", "seconds"
_MAX_MEANS = 500


class Detail(NamedTuple):
    """How many points a page may have."""

    points: int  # in all its curves
    least_curves: int  # that they are shared among, so that a page with few curves is smaller
    zoom: tuple[str, float, float] | None = None  # an axis and a range, in which it gets all the record's points


class Traces:
    def __init__(self, job: Job, detail: Detail, curves: int) -> None:
        self._job, self._zoom = job, detail.zoom
        self._limit = max(50, detail.points // max(detail.least_curves, curves))
        self._begins = np.array([each.begins for each in job.attempts])
        self._tokens: list[tuple[Array, Array] | None] = []
        for attempt in job.attempts:
            self._tokens.append(self._tokens_by_step(attempt))

    def of_job(self, names: Collection[str] | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """By name: the curve of the steps that were kept, and then each stretch that a restart threw away."""
        for name, kept in self._job.curves(names).items():
            yield name, self._trace(kept)
        for attempt, name, own in self._job.pieces(names) if len(self._job.attempts) > 1 else ():
            if (own.steps > attempt.kept_until).any():
                last_kept = own.steps[own.steps <= attempt.kept_until].max(initial=-1)  # so that it branches off there
                branch = own.between(last_kept - 0.5, math.inf)._replace(means=None)
                yield name, self._trace(branch) | {"thrownAway": attempt.number}

    def placed(self, steps: Array, seconds: Array) -> dict[str, Any]:
        tokens = self._tokens_at(steps, seconds)
        return {
            "steps": listed(steps, 15),
            "seconds": listed(seconds, 9),
            "tokens": None if tokens is None else listed(tokens.round(), 15),
        }

    def _trace(self, curve: Curve) -> dict[str, Any]:
        places, zoomed = _thinned(curve.values, self._limit), self._zoomed(curve)
        is_cut = len(places) < len(curve.values)
        if is_cut and zoomed is not None:
            closer = zoomed[_thinned(curve.values[zoomed], 8 * self._limit)]
            places, is_cut = np.union1d(places, closer), len(closer) < len(zoomed)
        shown = curve.part(places)
        trace = {"values": listed(shown.values, 6), **self.placed(shown.steps, shown.seconds)}
        trace |= {"isCut": is_cut, "thinnedFrom": _thinned_from(curve)}
        if (is_cut or curve.means) and len((means := _evened(curve.averageable())).steps):
            middles = np.round((np.append(curve.steps[0], means.steps[:-1]) + means.steps) / 2)
            placed = self.placed(middles, np.interp(middles, curve.steps, curve.seconds))
            trace["means"] = {"values": listed(means.values, 6), **placed}
        return trace

    def _zoomed(self, curve: Curve) -> np.ndarray | None:
        """The places in the range, and the nearest on each side."""
        if self._zoom is None:
            return None
        axis, low, high = self._zoom
        along = self._tokens_at(curve.steps, curve.seconds) if axis == "tokens" else getattr(curve, axis)
        if along is None:
            return None
        first, end = int(np.searchsorted(along, low)), int(np.searchsorted(along, high, "right"))
        return np.arange(max(0, first - 1), min(len(along), end + 1))

    def _tokens_by_step(self, attempt: Attempt) -> tuple[Array, Array] | None:
        lead, whole, before = attempt.run.lead, attempt.figures.tokens, 0.0
        link = self._job.links[attempt.number - 1]
        if link.resumes is not None and link.resumed_at and self._job.only is None:
            if (earlier := self._tokens[link.resumes]) is None:
                return None
            before = float(np.interp(link.resumed_at, *earlier))
        if not (whole and lead.latest.tokens):
            return None
        known = np.isfinite(counts := lead.column("tokens"))
        # The ranks' batches are alike enough for one rank's share to stand for the job's.
        counts = before + np.append(0, counts[known]) * whole / lead.latest.tokens
        return np.append(lead.start_step, lead.column("step")[known]), counts

    def _tokens_at(self, steps: Array, seconds: Array) -> Array | None:
        attempts, tokens = np.maximum(np.searchsorted(self._begins, seconds) - 1, 0), np.zeros(len(steps))
        for at in np.unique(attempts).tolist():
            if (known := self._tokens[at]) is None:
                return None
            tokens[attempts == at] = np.interp(steps[attempts == at], *known)
        return tokens


def listed(values: Array, digits: int) -> list[Any]:
    """Rounded to so many digits. What is not finite becomes null in JSON."""
    values = np.where(np.abs(values) < 1e100, values, np.nan)
    powers = np.clip(digits - 1 - np.floor(np.log10(np.abs(np.where(values == 0, 1, values)))), -200, 200)
    up, down = 10.0 ** np.maximum(powers, 0), 10.0 ** np.maximum(-powers, 0)
    rounded = np.round(values * up / down) * down / up
    is_whole = ((rounded % 1 == 0) & (np.abs(rounded) < 2**53)).all()
    return list((rounded.astype(np.int64) if is_whole else rounded).tolist())


def _thinned(values: Array, limit: int) -> np.ndarray:
    """The places of each stretch's extremes, and of the first and last value. A gap counts as the highest."""
    if len(values) <= limit:
        return np.arange(len(values))
    size = math.ceil(2 * len(values) / limit)
    stretches = np.pad(np.nan_to_num(values, nan=np.inf), (0, -len(values) % size), "edge").reshape(-1, size)
    starts = np.arange(len(stretches)) * size
    return np.unique([0, *(starts + stretches.argmin(axis=1)), *(starts + stretches.argmax(axis=1)), len(values) - 1])


def _thinned_from(curve: Curve) -> int | None:
    """The step from which the record lacks some of the points."""
    if curve.is_whole or len(curve.steps) < 2:
        return None
    gaps = np.diff(curve.steps)
    wider = np.flatnonzero(gaps > gaps[:ALWAYS_KEPT].max())
    return int(curve.steps[wider[0]]) if wider.size else None


def _evened(curve: Curve) -> Curve:
    """Fewer points, each the mean of those that it replaces."""
    if (count := len(curve.steps)) <= _MAX_MEANS:
        return curve
    starts = np.unique(np.searchsorted(curve.steps, np.linspace(curve.steps[0], curve.steps[-1], _MAX_MEANS, False)))
    weights = np.maximum(np.diff(curve.steps, prepend=curve.steps[0]), 1)
    means = np.add.reduceat(curve.values * weights, starts) / np.add.reduceat(weights, starts)
    return curve.part(np.append(starts[1:], count) - 1)._replace(values=means)
