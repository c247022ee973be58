"""The blocks' norms over the steps, with the ranks' shards and the stages of a pipeline joined."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otel_train._internal.records.compact import Array
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog


@dataclass(frozen=True)
class Layer:
    """The fields are keys of `--json`, so they can't be renamed."""

    name: str
    step: int
    gradient_norm: float | None
    weight_norm: float | None
    update_ratio: float | None


class LayerMap(NamedTuple):
    """Each table has a row for each name and a column for each step. NaN is unknown, or not finite."""

    names: list[str]
    steps: list[int]
    gradient_norms: Array
    weight_norms: Array
    update_ratios: Array

    def latest(self) -> list[Layer]:
        """Each block at the last step at which most is known of it."""
        found = []
        for name, figures in zip(self.names, np.stack(self[2:], axis=1), strict=True):
            if (known := np.isfinite(figures).sum(axis=0)).any():
                at = len(known) - 1 - int(known[::-1].argmax())
                values = (float(f"{each:.6g}") if np.isfinite(each) else None for each in figures[:, at])
                found.append(Layer(name, self.steps[at], *values))
        return found


def layer_map(run: RecordedRun) -> LayerMap:
    stages: defaultdict[object, list[Rank]] = defaultdict(list)
    for rank in run.ranks:
        stages[rank.info(catalog.ROLE_PIPELINE)].append(rank)
    cells: dict[str, dict[int, Array]] = {}
    for stage, ranks in stages.items():
        is_whole = len(run.ranks) == run.world_size
        for step, names, norms in _joined(ranks, is_whole):
            for name, each in zip(names, norms, strict=True):
                cells.setdefault(name if stage is None else f"stage {stage}: {name}", {})[step] = each
    steps = sorted({step for row in cells.values() for step in row})
    table = np.full((3, len(cells), len(steps)), np.nan)
    columns = {step: at for at, step in enumerate(steps)}
    for at, row in enumerate(cells.values()):
        table[:, at, [columns[step] for step in row]] = np.transpose(list(row.values()))
    gradients, weights, updates = table
    ratios = np.divide(updates, weights, out=np.full_like(updates, np.nan), where=weights > 0)
    return LayerMap(list(cells), steps, gradients, weights, ratios)


def _joined(ranks: list[Rank], is_whole: bool) -> list[tuple[int, tuple[str, ...], Array]]:
    """A step of a sharded model counts only if every rank has it."""
    found = []
    for step, first in sorted(ranks[0].layers.by_step.items()):
        parts = [rank.layers.by_step.get(step) for rank in ranks] if first.sharded else [first]
        alike = [each.norms for each in parts if each is not None and each.names == first.names]
        if len(alike) == len(parts) and (is_whole or not first.sharded):
            found.append((step, first.names, np.sqrt(np.square(np.array(alike, dtype=float)).mean(axis=0))))
    return found
