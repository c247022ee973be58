"""A training with as much to report as one on a CPU can have. It takes the GPU of the stand-in driver for its own."""

import dataclasses
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_train
from otel_train._internal.adapters.torch import devices
from otel_train._internal.runtime import runs

describe = devices.describe
devices.describe = lambda places: dataclasses.replace(describe(places), uuids=("GPU-20ab",))

otel_train.init(run_name="fullest", total_steps=100_000, peak_flops="1G", price_per_hour=2, exit_timeout=60)
model = nn.Sequential(nn.Embedding(9, 4), *(nn.Linear(4, 4) for _ in range(25)))
groups = [{"params": [each]} for each in model.parameters()]
optimizers = [torch.optim.SGD(groups[place::5], lr=1e-4) for place in range(5)]
scaler, loader = torch.amp.GradScaler("cpu"), DataLoader(torch.ones(40, 3, dtype=torch.long), 2)
for epoch in range(500):
    for batch in loader:
        scaler.scale(model(batch).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        time.sleep(0.01)
    with torch.no_grad():
        for batch in loader:
            model(batch)
    torch.save(model.state_dict(), "model.pt")
    torch.load("model.pt", weights_only=True)
    if epoch > 5 and any(len(gpu.values) >= 17 for gpu in runs.current.reporting.gauges.gpus()):
        break
