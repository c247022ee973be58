"""A small regression that overfits, and can be stopped, resumed or slowed on one rank. It prints its values."""

import argparse
import json
import os
import signal
import time

import torch
from torch import distributed, nn

import otel_train

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--optimizer", default="SGD")
options = parser.parse_args()
STOP_AT, SLOW_RANK = (int(os.environ.get(name, -1)) for name in ("STOP_AT", "SLOW_RANK"))
OUT, PAUSE = os.environ.get("OUT", "."), float(os.environ.get("PAUSE", 0))

if "RANK" in os.environ:
    distributed.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
truth, inputs = torch.randn(8, 1), torch.randn(352, 8)
targets = (inputs @ truth).tanh() + 0.4 * torch.randn(352, 1)
model = nn.Sequential(nn.Linear(8, options.width), nn.ReLU(), nn.Linear(options.width, 1))
optimizer, done = getattr(torch.optim, options.optimizer)(model.parameters(), lr=options.lr), 0
os.makedirs(OUT, exist_ok=True)
if saved := sorted(int(name[1:-3]) for name in os.listdir(OUT) if name.endswith(".pt")):
    state = torch.load(f"{OUT}/s{(done := saved[-1])}.pt", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
if rank == SLOW_RANK:
    model[0].weight.register_hook(lambda _: time.sleep(0.02))
trained = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
values = {"loss": {}, "val/loss": {}}

for step in range(done + 1, options.steps + 1):
    rows = torch.randint(96, (16,), generator=torch.Generator().manual_seed(step * 100 + rank))
    loss = nn.functional.mse_loss(trained(inputs[rows]), targets[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    values["loss"][step] = loss.item()
    time.sleep(PAUSE)
    if step % 40 == 0:
        model.eval()
        with torch.no_grad():
            batches = []
            for x, y in zip(inputs[96:].split(8), targets[96:].split(8), strict=True):
                batches.append(nn.functional.mse_loss(model(x), y).item())
                otel_train.log({"val/loss": batches[-1]})
        values["val/loss"][step] = sum(batches) / len(batches)
        model.train()
    if step % 100 == 0 and rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{OUT}/s{step}.pt")
    if step == STOP_AT:
        break

print(json.dumps({"rank": rank, **values}), flush=True)
if step == STOP_AT:
    if distributed.is_initialized():
        distributed.barrier()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
