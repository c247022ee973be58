"""What came before a divergence: the learning rate, the gradient norm, and the block that grew first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from otel_train._internal.diagnosis.learning.layers import LayerMap, layer_map
from otel_train._internal.records.curves import Curve, curves
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import curve_names, thresholds

_LEAST_EARLIER = 3  # values, for a usual level


def lead_up(run: RecordedRun, onset: int, until: int) -> Iterator[str]:
    """`until`: the last step that belongs to the story, such as that of the first NaN."""
    found = curves(run, curve_names.OWN)
    if (rates := found.get(curve_names.LEARNING_RATE)) is not None:
        yield from _of_rate(rates, onset)
    if (norms := found.get(curve_names.GRADIENT_NORM)) is not None:
        yield from _of_norm(norms, onset, until)
    yield from _of_layers(layer_map(run), onset, until)


def _of_rate(rates: Curve, onset: int) -> Iterator[str]:
    known = rates.values[(rates.steps <= onset) & np.isfinite(rates.values)]
    if known.size:
        is_rising = known.size > 2 and bool((np.diff(known) >= 0).all()) and known[-1] > known[-2] > known[-3]
        yield f"The learning rate was {known[-1]:.3g}" + ", and still warming up" * bool(is_rising)


def _of_norm(norms: Curve, onset: int, until: int) -> Iterator[str]:
    earlier = norms.values[(norms.steps < onset) & np.isfinite(norms.values)]
    if not earlier.size:
        return
    usual = f"The gradient norm was about {np.median(earlier[len(earlier) // 2 :]):.3g} before that"
    later = (norms.steps >= onset - 1) & (norms.steps <= until)
    if (bad := norms.steps[later & np.isnan(norms.values) & (norms.steps < until)]).size and onset == until:
        yield f"{usual}, and not finite at step {int(bad[0]):,}, while the loss still was"
    elif (seen := np.flatnonzero(later & np.isfinite(norms.values))).size:
        top = seen[norms.values[seen].argmax()]
        yield f"{usual}, and {norms.values[top]:.3g} at step {int(norms.steps[top]):,}"
    else:
        yield usual


def _of_layers(layers: LayerMap, onset: int, until: int) -> Iterator[str]:
    steps = np.array(layers.steps)
    # Layers may grow before the loss does, so their usual level is from well before it.
    earlier = np.flatnonzero(steps < onset)
    base = layers.gradient_norms[:, earlier[len(earlier) // 2 :]]
    rows = np.flatnonzero((base > 0).sum(axis=1) >= _LEAST_EARLIER)
    if len(rows) < 2:
        return
    seen = np.flatnonzero((steps <= until) & np.isfinite(layers.gradient_norms[rows]).any(axis=0))
    growth = np.nan_to_num(layers.gradient_norms[rows][:, seen] / np.nanmedian(base[rows], axis=1, keepdims=True))
    calm = np.flatnonzero((growth.max(axis=0) < thresholds.LAYER_GROWTH_FACTOR) & (steps[seen] < onset))
    grown = np.flatnonzero(growth.max(axis=0) >= thresholds.LAYER_GROWTH_FACTOR)
    if not calm.size or not (grown := grown[grown > calm[-1]]).size:
        return
    factors = growth[:, grown[0]]
    name, others = layers.names[rows[factors.argmax()]], int((factors >= thresholds.LAYER_GROWTH_FACTOR).sum()) - 1
    size = f"{factors.max():.3g} times its usual norm at step {int(steps[seen][grown[0]]):,}"
    if others:
        yield f"The gradients of {others + 1:,} blocks grew together. That of {name} grew most, to {size}"
    else:
        yield f"The first gradient to grow was that of {name}, to {size}"
