"""A row of the differential suite in `tests/harm`."""

import re
import textwrap
from dataclasses import dataclass, field

_START = """
import os, signal, sys, time, warnings
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def train(steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""
_END = """
print([each.sum().item() for each in model.parameters()], torch.rand(()).item())
"""


@dataclass
class Program:
    """Its body has `model`, `optimizer` and `train()`. One that reaches its end prints its weights and random state."""

    body: str
    code: int = 0
    first: str = ""  # comes before any import
    variables: dict = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    trains: bool = True
    with_torch: bool = True
    same_stderr: bool = True  # False where a tool writes times or process ids there

    @property
    def is_fresh(self):
        """A forked script finds Dynamo imported before our hooks, and writes to stderr at exit. These could tell."""
        return bool(self.first or not self.with_torch or re.search(r"torch\.(compile|export)|SIGPIPE", self.body))

    @property
    def source(self):
        body = textwrap.dedent(self.body)
        return self.first + (_START + body + _END if self.with_torch else body)
