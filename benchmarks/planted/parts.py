"""The model, data and optimizer of a planted training, whichever trainer runs it. None of this knows of otel-train."""

import json
import math
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, get_worker_info

plan = SimpleNamespace(**json.loads(os.environ["PLAN"]))
is_resumed = "--resume" in sys.argv
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FEATURES, WIDTH = 16, 24
BATCHES = plan.epoch_steps * plan.accumulation  # in an epoch
STEPS = plan.epochs * plan.epoch_steps
torch.set_num_threads(1)
torch.manual_seed(plan.seed)


def body() -> nn.Module:
    if plan.model == "convolution":
        layers = [nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()]
    elif plan.model == "attention":
        block = nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True)
        layers = [nn.Unflatten(1, (4, 4)), block, nn.Flatten(), nn.Linear(FEATURES, WIDTH)]
    else:
        layers = [nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers)


class Net(nn.Module):
    _keys_to_ignore_on_save = None  # the Trainer reads it before it warns of missing keys

    def __init__(self) -> None:
        super().__init__()
        self.body, self.middle, self.head = body(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.calls = 0
        if plan.case == "frozen body":
            self.body.requires_grad_(False)
        elif plan.case == "rare head":
            self.rare = nn.Linear(WIDTH, 1)
        elif plan.case == "experts":
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def train(self, mode: bool = True) -> "Net":
        super().train(mode)
        if plan.case == "frozen batch norm":
            self.body.eval()
        return self

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.calls += torch.is_grad_enabled()
        is_late = self.calls > (plan.onset - 1) * plan.accumulation
        hidden = checkpoint(self.body, x, use_reentrant=True) if plan.case == "checkpoint" else self.body(x)
        hidden = self.middle(hidden.detach() if plan.case == "detach" else hidden)
        if plan.case == "experts":
            hidden = hidden + self.experts[min(7, int(torch.empty(()).exponential_(1.2)))](hidden)
        if plan.case == "NaN in a layer" and is_late:
            hidden = (hidden - 50).log()
        output = self.head(hidden.tanh())
        if plan.case == "rare head" and not self.calls % plan.onset:
            output = output + self.rare(hidden)
        return {"loss": nn.functional.mse_loss(output, labels) * (plan.case != "masked loss" or not is_late)}


def rows(count: int = BATCHES * plan.batch * ranks) -> list[dict[str, torch.Tensor]]:
    x = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(plan.seed))
    labels = x.sum(1, keepdim=True) / 4
    if plan.case == "NaN in a sample" and count > plan.sample:
        x[plan.sample, 1] = math.nan
    return [{"x": each, "labels": label} for each, label in zip(x, labels, strict=True)]


class Stream(IterableDataset[dict[str, torch.Tensor]]):
    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        return iter(rows()[worker.id :: worker.num_workers] if worker and plan.case == "split stream" else rows())


def loader(splits_ranks: bool = True) -> DataLoader[Any]:
    if plan.case in ("whole stream", "split stream"):
        return DataLoader(Stream(), plan.batch, num_workers=2)
    if plan.case == "full batch":
        return DataLoader(rows(plan.batch) * BATCHES, plan.batch)
    data, sampler = rows(), None
    if plan.case == "replay buffer":
        data = data[: plan.batch + 2]
        sampler = RandomSampler(data, True, BATCHES * plan.batch)
    elif plan.case == "no set_epoch" or (plan.case == "two ranks" and splits_ranks):
        sampler = DistributedSampler(data, ranks, rank)
    return DataLoader(data, plan.batch, sampler is None and plan.shuffle, sampler)


def optimizer_of(model: Net) -> torch.optim.Optimizer:
    weights = [each for name, each in model.named_parameters() if plan.case != "left out" or "middle" not in name]
    if plan.optimizer == "SGD":
        return torch.optim.SGD(weights, plan.rate, momentum=0.9)
    made: torch.optim.Optimizer = getattr(torch.optim, plan.optimizer)(weights, plan.rate)
    return made


def schedule_of(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    end = plan.onset - 1 if plan.case == "short schedule" else STEPS
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0, min((done + 1) / 8, 1 - done / end)))


def renamed(weights: dict[str, Any]) -> dict[str, Any]:
    return {f"module.{name}": each for name, each in weights.items()}
