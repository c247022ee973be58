"""Which of a model's parameters need a gradient. Freezing one changes the FLOPs, and PyTorch has no hook for that.

A small model's parameters are all read before each call. For a large one that would cost more than the rest of a step's
hooks, and a cheaper sign serves: freezing or unfreezing the weight of a `Linear` or an `Embedding` changes the number
of autograd nodes that a call makes. Its other matrices, such as a convolution's, are read in turns, a few at each call.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from itertools import chain, repeat
from typing import Any

import torch

_FEW_PARAMETERS = 32
_MATRICES_AT_ONCE = 6  # spread over the model, so that a freeze of several layers is seen at once
_CAREFUL_CALLS = 200  # that read everything, after a change: one freeze is often followed by another
_SHOWN_BY_NODES = torch.nn.Linear.forward, torch.nn.Embedding.forward
_joined, _FLAG, _FOR_NONE = chain.from_iterable, repeat("requires_grad"), repeat(False)


class Freezing:
    def __init__(self, layers: list[torch.nn.Module]) -> None:
        """Keeps the layers' tables and not their contents, since sharding and lazy layers replace parameters."""
        tables = [layer._parameters for layer in layers]
        # A view follows its dictionary. A scripted layer's table is no dictionary, and gives a list.
        self._held = [table.values() for table in tables if type(table) in (dict, OrderedDict)]
        self._scripted = [table for table in tables if type(table) not in (dict, OrderedDict)]
        self._size = sum(map(len, self._held))
        others = [] if self._scripted else [each for each in layers if type(each).forward not in _SHOWN_BY_NODES]
        matrices = [(layer._parameters, name) for layer in others for name in layer._parameters]
        matrices = [(table, name) for table, name in matrices if _may_be_a_matrix(table[name])]
        turns = math.ceil(len(matrices) / _MATRICES_AT_ONCE)
        self._turns = [matrices[turn::turns] for turn in range(turns)]
        self.nodes_tell = self._size > _FEW_PARAMETERS and not self._scripted  # until a counted call shows otherwise
        self.is_assumed = False  # the latest state was not read in full, so the call's nodes are to be counted
        self._state = b""
        self._turn_states: list[list[bool]] = []
        self._quick_calls, self._careful_calls = 0, 0

    def state(self) -> bytes:
        """For the call that is about to begin."""
        if self._quick_calls <= 0:
            return self.read()
        self._quick_calls, self.is_assumed = self._quick_calls - 1, True
        if self._turns:
            turn = self._quick_calls % len(self._turns)
            if _read(self._turns[turn]) != self._turn_states[turn]:
                return self.read()
        return self._state

    def read(self) -> bytes:
        tables = [*self._held, *(each.values() for each in self._scripted)] if self._scripted else self._held
        state = bytes(map(getattr, _joined(tables), _FLAG, _FOR_NONE))
        if self.nodes_tell:
            self.is_assumed = False
            if self._state not in (b"", state):
                self.be_careful()
            self._careful_calls -= 1
            # A bias or a norm's scale may change unseen, and counts among the trainable parameters.
            self._quick_calls = self._size if self._careful_calls < 0 else 0
            self._state, self._turn_states = state, list(map(_read, self._turns)) if self._quick_calls else []
        return state

    def forget_layers(self) -> None:
        self._held, self._scripted, self._turns, self._turn_states = [], [], [], []

    def be_careful(self) -> None:
        self._quick_calls, self._careful_calls = 0, _CAREFUL_CALLS

    def distrust_nodes(self) -> None:
        """Compiled code, a reentrant checkpoint and a custom function each make one node, whatever is frozen."""
        self.nodes_tell, self.is_assumed, self._quick_calls = False, False, 0


def _read(matrices: list[tuple[Any, str]]) -> list[bool]:
    return [each.requires_grad for table, name in matrices if (each := table.get(name)) is not None]


def _may_be_a_matrix(parameter: Any) -> bool:
    """Sharding may have left one flat or empty, and a lazy layer has yet to make it."""
    is_plain = type(parameter) is torch.nn.Parameter and not vars(parameter)
    return parameter is not None and not (is_plain and parameter.dim() == 1 and parameter.numel())
