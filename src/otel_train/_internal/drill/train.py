"""The drill's job: a plain DDP training that knows nothing of otel-train, and in which one rank meets a fault.

It is copied to a folder of its own and run as a script. It prints `training` once it is under way, and the rank at
fault prints `staged` when the fault has begun.
"""

from __future__ import annotations

import argparse
import math
import os
import signal
import statistics
import time

import torch
from torch import distributed, nn
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, BATCH_SIZE, STEPS_IN_EPOCH = 64, 8, 40
WARM_UP_STEPS, FAULT_STEP = 5, 15
WORK_SECONDS = 0.03  # in each forward pass: so small a model would otherwise have steps that are all noise


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.seconds = WORK_SECONDS

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.first(inputs).tanh()
        time.sleep(self.seconds)
        outputs: torch.Tensor = self.second(hidden)
        return outputs


def train(fault: str | None, device: torch.device, seconds: float, trained: torch.Tensor) -> None:
    """Goes on for whole epochs, until it has trained for that long. The ranks agree on the time so far in `trained`."""
    torch.manual_seed(0)
    model = Model().to(device)
    replicated = nn.parallel.DistributedDataParallel(model, device_ids=None if device.type == "cpu" else [device])
    optimizer = torch.optim.SGD(replicated.parameters(), lr=0.1)
    rows = TensorDataset(torch.randn(STEPS_IN_EPOCH * BATCH_SIZE * distributed.get_world_size(), WIDTH))
    sampler: DistributedSampler[int] = DistributedSampler(rows)
    loader = DataLoader(rows, BATCH_SIZE, sampler=sampler)
    step_times: list[float] = []
    while True:
        sampler.set_epoch(len(step_times))
        for (batch,) in loader:
            began, step = time.perf_counter(), len(step_times) + 1
            now = fault if step == FAULT_STEP else None
            if now in ("hang", "slow", "kill"):
                print("staged", flush=True)
            if now == "hang":
                time.sleep(10**6)
            elif now == "slow":  # every step then takes twice as long, however fast the machine is
                model.seconds += statistics.median(step_times[WARM_UP_STEPS:])
            elif now == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif now == "nan":
                batch[0, 0] = math.nan
            batch = batch.to(device)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(replicated(batch), batch)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if math.isnan(loss.item()) and now == "nan":
                print("staged", flush=True)
            if step == WARM_UP_STEPS:
                print("training", flush=True)
            step_times.append(time.perf_counter() - began)
        trained.fill_(sum(step_times[WARM_UP_STEPS:]))
        distributed.all_reduce(trained, distributed.ReduceOp.MIN)
        if trained.item() >= seconds:
            return


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in "backend", "device", "prefix", "fault":
        parser.add_argument(f"--{name}")
    parser.add_argument("--seconds", type=float)
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    distributed.init_process_group(
        options.backend,
        store=PrefixStore(options.prefix, store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    # It outlives the group: PyTorch 2.4 deadlocks if gloo's thread frees a tensor while the group is destroyed.
    trained = torch.zeros((), device=device)
    train(options.fault, device, options.seconds, trained)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
