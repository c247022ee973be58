"""Holds a rank's many lines in little memory, since a report may have a thousand ranks."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from types import GenericAlias
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from otel_train._internal.schema.record_format import Layers, Work

Array = NDArray[np.float64]
_Kind = TypeVar("_Kind")
_MAX_ROWS = 512
_MAX_LAYER_LINES, _TROUBLED_LAYER_LINES = 96, 32


class History:
    """A bounded table that keeps evenly spaced rows, and always the latest."""

    def __init__(self, width: int) -> None:
        self._packed: Array = np.empty((0, width))
        self._unpacked: list[Sequence[Any]] = []  # later rows, most of which the thinning will drop
        self._last: list[Sequence[Any]] = []
        self._stride, self._seen = 1, 0

    def extend(self, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            while (self._seen + len(rows)) > _MAX_ROWS * self._stride:
                self._unpacked = self._unpacked[len(self._packed) % 2 :: 2]
                self._packed, self._stride = self._packed[::2], self._stride * 2
            self._unpacked += rows[self.wanted()]
            self._seen += len(rows)
            self._last = [rows[-1]] if (self._seen - 1) % self._stride else []

    def wanted(self) -> slice:
        """Of the next rows, `extend` uses none but these and the last."""
        return slice(-self._seen % self._stride, None, self._stride)

    def pack(self) -> None:
        if self._unpacked:
            self._packed, self._unpacked = self._followed_by(self._unpacked), []

    def columns(self) -> Array:
        """Unknown values are NaN."""
        return self._followed_by(self._unpacked + self._last).T

    def column(self, place: int) -> Array:
        later = np.array([row[place] for row in self._unpacked + self._last], dtype=float)
        return np.concatenate([self._packed[:, place], later])

    def _followed_by(self, rows: list[Sequence[Any]]) -> Array:
        return np.concatenate([self._packed, np.array(rows, dtype=float).reshape(-1, self._packed.shape[1])])


class PackedLines(Generic[_Kind]):
    """Lines that a rank may have thousands of. As objects they would take twenty times the memory."""

    def __init__(self, kind: type[_Kind]) -> None:
        self._kind = kind
        self._packed: list[bytes] = []
        self._unpacked: list[_Kind] = []

    def extend(self, found: list[_Kind]) -> None:
        self._unpacked += found

    def has_unpacked(self) -> bool:
        return bool(self._unpacked)

    def pack(self) -> None:
        if self._unpacked:
            self._packed.append(zlib.compress(msgspec.json.encode(self._unpacked), 1))
            self._unpacked = []

    def all(self) -> list[_Kind]:
        kind = GenericAlias(list, self._kind)
        parts = (msgspec.json.decode(zlib.decompress(part), type=kind) for part in self._packed)
        return [line for part in parts for line in part] + self._unpacked


class SingleSteps:
    """A row for each step: its seconds of own work, and its tokens or samples. What is unknown is NaN."""

    def __init__(self) -> None:
        self.steps: NDArray[np.int64] = np.empty(0, np.int64)
        self.values: NDArray[np.float32] = np.empty((0, 2), np.float32)

    def __len__(self) -> int:
        return len(self.steps)

    def extend(self, found: list[Work]) -> None:
        if rows := [row for line in found for row in line.steps]:
            self.steps = np.concatenate([self.steps, np.array([row[0] for row in rows], np.int64)])
            self.values = np.concatenate([self.values, np.array([row[1:] for row in rows], np.float32)])


class LayerNorms(NamedTuple):
    updates: int
    sharded: bool
    near_trouble: bool
    names: tuple[str, ...]
    norms: NDArray[np.float32]  # a row of three for each name


class LayerLines:
    """Thins them by the count of updates, so that all ranks keep the same steps."""

    def __init__(self) -> None:
        self.by_step: dict[int, LayerNorms] = {}
        self._names: tuple[str, ...] = ()  # shared between lines

    def extend(self, found: list[Layers]) -> None:
        for line in (each for each in found if len(each.norms) == 3 * len(each.names)):
            self._names = self._names if self._names == tuple(line.names) else tuple(line.names)
            with np.errstate(over="ignore"):
                norms = np.array(line.norms, dtype=np.float32).reshape(-1, 3)
            self.by_step[line.step] = LayerNorms(line.updates, line.sharded, line.near_trouble, self._names, norms)
        stride = 1
        while len(self.by_step) > _MAX_LAYER_LINES and stride < 2**62:
            troubled = [step for step, each in self.by_step.items() if each.near_trouble]
            kept = {*troubled[-_TROUBLED_LAYER_LINES:], max(self.by_step)}
            stride *= 2
            self.by_step = {
                step: each for step, each in self.by_step.items() if step in kept or not each.updates % stride
            }
