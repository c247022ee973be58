"""What an optimizer has at its first update, and whether its weights are those of a file that the script read."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from otel_train._internal.core.pending import Numbers, Pending
from otel_train._internal.readers import tensors
from otel_train._internal.util import stored

_VALUES = 8  # of each matrix
_MAX_MATRICES, _MAX_FILES, _MAX_DEPTH = 1024, 8, 3
_TOLERANCE = 0.01  # a cast to bfloat16 changes less
_LEAST_MATCHING = 0.25  # a weight that has hardly been trained also matches a fresh model with the same seed


class _Sketch(NamedTuple):
    shapes: list[torch.Size]
    values: Numbers

    def rows(self) -> Iterator[tuple[torch.Size, list[float]]]:
        values = self.values.values or []
        return zip(self.shapes, (values[at : at + _VALUES] for at in range(0, len(values), _VALUES)), strict=False)


class LoadedFiles:
    """A few values of each matrix, since the script may free what it has loaded."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.sketches: list[_Sketch] = []
        self.with_optimizer = False
        self.count = 0

    def add(self, loaded: object) -> None:
        """None for a load whose contents can't be seen."""
        self.count += 1
        if loaded is None or self.count > _MAX_FILES:
            self.sketches, self.count = [], _MAX_FILES
            return
        tables = list(_tables_in(loaded))
        matrices = [each for table in tables for each in dict.values(table) if _is_a_matrix(each)]
        self.sketches += _sketches(matrices)
        self.with_optimizer |= bool(matrices) and any(dict.__contains__(each, "param_groups") for each in tables)


class WeightsMatch(Pending):
    def __init__(self, loaded: list[_Sketch], weights: Iterable[Any]) -> None:
        self._loaded, self._own = loaded, _sketches(list(filter(_is_a_matrix, weights)))

    def poll(self) -> bool:
        if not self.ready and all(each.values.poll() for each in self._loaded + self._own):
            by_shape: defaultdict[torch.Size, list[list[float]]] = defaultdict(list)
            for shape, values in (row for each in self._loaded for row in each.rows()):
                by_shape[shape].append(values)
            own = [row for each in self._own for row in each.rows()]
            found = [
                any(_are_close(values, each) for each in by_shape[shape]) for shape, values in own if by_shape[shape]
            ]
            self.value = float(sum(found) > _LEAST_MATCHING * len(found)) if 2 * len(found) > len(own) else None
            self.ready, self._loaded, self._own = True, [], []
        return self.ready


def has_state(optimizer: Any) -> bool:
    states = (each for each in optimizer.state.values() if isinstance(each, dict))
    return any(value is not None for each in states for value in each.values())


def _tables_in(loaded: object, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """An optimizer's moments have the weights' shapes, so its own table is not entered."""
    if (table := stored.table(loaded)) is not None:
        yield table
    if depth < _MAX_DEPTH and not (table is not None and dict.__contains__(table, "param_groups")):
        items = stored.sequence(loaded) if table is None else iter(dict.values(table))
        for each in itertools.islice(items or (), _MAX_MATRICES):
            if not issubclass(type(each), torch.Tensor):
                yield from _tables_in(each, depth + 1)


def _is_a_matrix(tensor: Any) -> bool:
    return tensors.is_readable(tensor) and tensor.is_floating_point() and tensor.dim() > 1 and _is_large(tensor)


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.element_size() > 1 and bool(tensor.numel()) and max(tensor.shape) >= _VALUES


def _sketches(matrices: list[torch.Tensor]) -> list[_Sketch]:
    by_device: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for each in matrices[:_MAX_MATRICES]:
        by_device[each.device].append(each)
    return [
        _Sketch([each.shape for each in group], tensors.read_numbers(torch.cat(list(map(_first_values, group)))))
        for group in by_device.values()
    ]


def _first_values(matrix: torch.Tensor) -> torch.Tensor:
    along = matrix.shape.index(max(matrix.shape))
    return matrix.detach().as_strided((_VALUES,), (matrix.stride(along),)).float()


def _are_close(first: list[float], second: list[float]) -> bool:
    limit = _TOLERANCE * max(map(abs, first))
    return not any(abs(a - b) > limit for a, b in zip(first, second, strict=True))
