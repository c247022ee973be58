"""One contestant of overhead.py: runs as many steps as each line of stdin says, and reports its CPU time."""

import sys
import time

import torch
from opentelemetry import metrics, trace
from torch import nn
from torch.utils.data import DataLoader

BATCH = 8


def main(variant: str, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(list(zip(torch.randn(8000, 16), torch.randn(8000, 1), strict=True)), batch_size=BATCH)

    def batches():
        while True:
            yield from loader

    stream = batches()

    def step():
        inputs, targets = next(stream)
        if device != "cpu":
            inputs, targets = inputs.to(device), targets.to(device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    tracer, meter = trace.get_tracer("benchmark"), metrics.get_meter("benchmark")
    steps, samples = meter.create_counter("steps"), meter.create_counter("samples")
    durations, losses = meter.create_histogram("duration"), meter.create_gauge("loss")
    labels = {"run": "benchmark", "rank": 0}

    def step_by_hand():
        began = time.perf_counter()
        with tracer.start_as_current_span("step", attributes=labels):
            loss = step()
        steps.add(1, labels)
        samples.add(BATCH, labels)
        durations.record(time.perf_counter() - began, labels)
        losses.set(loss.item(), labels)

    run = step_by_hand if variant == "by hand" else step
    for line in sys.stdin:
        for _ in range(int(line)):
            run()
        print(time.process_time(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
