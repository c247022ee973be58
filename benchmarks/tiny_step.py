"""One contestant: a tiny training step, padded to the length asked for with matrix work that empties the caches."""

import importlib
import itertools
import math
import os
import sys
import time
from array import array
from collections.abc import Callable, Iterator

import torch
from models import MODELS, WIDTH
from opentelemetry import metrics, trace
from torch import distributed, nn
from torch.utils.data import DataLoader
from turns import turns

BATCH = 8
Step = Callable[[], torch.Tensor]


class Padding:
    """It times itself, so that the noise of its own work can be taken out."""

    def __init__(self) -> None:
        self.cpu = self.wall = 0.0
        self._matrices, self._product = itertools.cycle(torch.rand(256, 192, 192)), torch.empty(192, 192)

    def until(self, moment: float) -> None:
        began, began_on_wall = time.thread_time(), time.perf_counter()
        while time.thread_time() < moment:
            torch.mm(next(self._matrices), next(self._matrices), out=self._product)
        self.cpu += time.thread_time() - began
        self.wall += time.perf_counter() - began_on_wall


def by_hand(step: Step, _: nn.Module) -> Callable[[], object]:
    tracer, meter = trace.get_tracer("benchmark"), metrics.get_meter("benchmark")
    steps, samples = meter.create_counter("steps"), meter.create_counter("samples")
    durations, losses = meter.create_histogram("duration"), meter.create_gauge("loss")
    labels = {"run": "benchmark", "rank": 0}

    def traced() -> None:
        began = time.perf_counter()
        with tracer.start_as_current_span("step", attributes=labels):
            loss = step()
        steps.add(1, labels)
        samples.add(BATCH, labels)
        durations.record(time.perf_counter() - began, labels)
        losses.set(loss.item(), labels)

    return traced


def with_tensorboard(step: Step, _: nn.Module) -> Callable[[], object]:
    from torch.utils.tensorboard import SummaryWriter

    writer, numbers = SummaryWriter(), itertools.count()
    return lambda: writer.add_scalar("loss", step().item(), next(numbers))


def with_traceml(step: Step, model: nn.Module) -> Callable[[], object]:
    import traceml_ai

    traceml_ai.init(mode="auto")

    def traced() -> None:
        with traceml_ai.trace_step(model):
            step()

    return traced


def built(name: str, device: str) -> nn.Module:
    """One of `MODELS`, or the MLP compiled, or on two ranks."""
    if name in MODELS:
        return MODELS[name]().to(device)
    if name == "compiled":
        return torch.compile(MODELS["mlp"]().to(device))
    rank = int(os.fork() == 0)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    return nn.parallel.DistributedDataParallel(MODELS["mlp"]().to(device))


def watched_step(variant: str, device: str, name: str) -> Callable[[], object]:
    torch.set_num_threads(1)
    model = built(name, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(list(zip(torch.randn(8000, WIDTH), torch.randn(8000, 1), strict=True)), batch_size=BATCH)

    def batches() -> Iterator[list[torch.Tensor]]:
        while True:
            yield from loader

    stream = batches()

    def step() -> torch.Tensor:
        inputs, targets = next(stream)
        if device != "cpu":
            inputs, targets = inputs.to(device), targets.to(device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    if variant == "otel-train":
        # Or each wait for a turn would get a span.
        importlib.import_module("otel_train._internal.core.steps.tally").SLOW_STEP_FACTOR = math.inf
    wrap = {"by hand": by_hand, "TensorBoard": with_tensorboard, "traceml-ai": with_traceml}.get(variant)
    run = wrap(step, model) if wrap else step
    while distributed.is_initialized() and distributed.get_rank():  # it fails once rank 0 has left
        run()
    return run


def main(variant: str, device: str = "cpu", name: str = "mlp") -> None:
    padding, durations = Padding(), array("d")
    run = watched_step(variant, device, name)

    def figures() -> dict[str, float]:
        found = {"padding cpu": padding.cpu, "padding wall": padding.wall}
        if variant == "otel-train":
            found["telemetry time"] = sys.modules["otel_train._internal.util.own_time"].spent.seconds
        if durations:
            found["p99.9"] = sorted(durations)[math.ceil(0.999 * len(durations)) - 1]
            del durations[:]
        return found

    for seconds in turns(figures):
        began, padded_until = time.perf_counter(), seconds and time.thread_time() + seconds
        run()
        if seconds:
            padding.until(padded_until)
        if variant == "timed":
            durations.append(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
