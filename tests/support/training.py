"""Small pieces of PyTorch training that many tests share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

COMPILED_LAYERS_ARE_COUNTED = torch.__version__ >= "2.5"


def regression(samples=10, batch_size=4, **options):
    """By default three batches, of 4, 4 and 2."""
    return DataLoader(TensorDataset(torch.randn(samples, 8), torch.randn(samples, 1)), batch_size, **options)


def model_and_optimizer(kind=torch.optim.SGD):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, kind(model.parameters(), lr=0.01)


def learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def step(model, optimizer, x=None, y=0.0):
    x = torch.randn(4, 8) if x is None else x
    return learn(optimizer, (model(x) - y).square().mean())


def counts(seen):
    """Steps, samples, epochs and evaluations."""
    spans = [len(seen.spans(f"training.{name}")) for name in ("epoch", "evaluation")]
    return seen.value("training.steps"), seen.value("training.samples"), *spans
