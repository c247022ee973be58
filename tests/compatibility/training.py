"""The training whose records are kept of each release: 3 epochs of 10 steps of 4 samples, on each rank."""

import os
import signal
import socket
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

ENDING, RANK = sys.argv[1], int(os.environ.get("RANK", 0))
BAD_STEP = 25
socket.gethostname = lambda: f"node{RANK}"  # the records are published

torch.manual_seed(0)
model = nn.Linear(8, 1)
if ENDING == "ranks":
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(TensorDataset(torch.randn(40, 8), torch.randn(40, 1)), batch_size=4)
step = 0
for epoch in range(1, 4):
    model.train()
    for x, y in loader:
        step += 1
        if ENDING == "killed" and step == BAD_STEP:
            time.sleep(6)  # longer than a line may wait to be written, and shorter than a stall
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2 if ENDING == "ranks" else 0.02)
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean() * (float("nan") if ENDING == "diverged" and step >= BAD_STEP else 1)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for x, _ in loader:
            model(x)
    if RANK == 0:
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")
if ENDING == "ranks":
    distributed.destroy_process_group()
