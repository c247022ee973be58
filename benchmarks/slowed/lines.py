"""A training whose functions take known shares of the time. It prints those, by its own clock.

PLAN has the `work` of each step, as a function's name and its seconds, and how many `seconds` to train for.
"""

import json
import os
import time
from collections import Counter

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

PLAN = json.loads(os.environ["PLAN"])
torch.set_num_threads(1)


def sleeps(seconds: float) -> None:
    time.sleep(seconds)


def loops(seconds: float) -> None:
    for _ in range(int(seconds * LOOPS)): pass  # fmt: skip  # noqa: E701


def loops_too(seconds: float) -> None:
    for _ in range(int(seconds * LOOPS)): pass  # fmt: skip  # noqa: E701


def one_call(seconds: float) -> None:
    sum(range(int(seconds * LOOPS)))


class Rows(Dataset):
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, _: int) -> torch.Tensor:
        for name, seconds in PLAN["work"]:
            began = time.perf_counter()
            globals()[name](seconds)
            yielded.append(time.perf_counter() - began)
        return torch.tensor([yielded.pop(0) for _ in PLAN["work"]])


class Device(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(PLAN["model"])
        return super().forward(x)


LOOPS, yielded, began = 2e6, [], time.perf_counter()
loops(1)
LOOPS /= time.perf_counter() - began
model, spent, in_workers = Device(16, 1), Counter(), Counter()
optimizer = torch.optim.SGD(model.parameters(), 0.001)
batches = iter(DataLoader(Rows(), num_workers=1)) if PLAN.get("workers") else None
start = time.perf_counter()
while time.perf_counter() - start < PLAN["seconds"]:
    loss = model(torch.randn(8, 16)).square().mean()
    for name, seconds in [("wait", 0)] if batches else PLAN["work"]:
        began = time.perf_counter()
        if batches:
            in_workers.update(dict(zip(dict(PLAN["work"]), next(batches)[0].tolist(), strict=True)))
        else:
            globals()[name](seconds)
        spent[name] += time.perf_counter() - began
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if batches:
    spent = Counter({name: spent["wait"] * each / in_workers.total() for name, each in in_workers.items()})
print(json.dumps({name: each / (time.perf_counter() - start) for name, each in spent.items()}))
