"""A training with one cause of slowness, or with that cause removed. It prints a step's seconds, by its own clock.

PLAN has the `cause`, its `size` as a rough share of a step, whether it is `fixed`, and a `seed`. Sleep stands for work.
"""

import gc
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

PLAN = json.loads(os.environ["PLAN"])
RANK, SIZE, FIXED = int(os.environ.get("RANK", "0")), PLAN["size"], PLAN["fixed"]
WORK, ROWS, WARM_UP = 0.02, 32, 6
LOST = 0.0 if FIXED else WORK * SIZE / (1 - SIZE)
torch.set_num_threads(1)
torch.manual_seed(PLAN["seed"] + RANK)
draw = random.Random(PLAN["seed"])


class Device(nn.Linear):
    def __init__(self, row_seconds: float = WORK / ROWS) -> None:
        super().__init__(16, 16)
        self.row_seconds = row_seconds

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(len(x) * self.row_seconds)
        return super().forward(x)


class Storage(Dataset):
    def __init__(self, batch_seconds: float) -> None:
        self.batch_seconds = batch_seconds

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.batch_seconds and not index % ROWS:
            time.sleep(self.batch_seconds)
        return torch.randn(16)


class SlowToSave:
    def __reduce__(self) -> tuple[type, tuple[()]]:
        time.sleep(10 * LOST)
        return dict, ()


def train(
    model: nn.Module,
    batch: Callable[[int], torch.Tensor] = lambda _: torch.randn(ROWS, 16),
    after: Callable[[int], object] = lambda _: None,
    steps: int = 126,
    timed_from: int = WARM_UP,
    passes: Callable[[torch.Tensor], object] | None = None,
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for step in range(steps):
        began = time.perf_counter() if step <= timed_from else began  # noqa: F821
        optimizer.zero_grad()
        passes(batch(step)) if passes else model(batch(step)).square().mean().backward()
        optimizer.step()
        after(step)
    print((time.perf_counter() - began) / (steps - timed_from))


def replicated() -> nn.Module:
    distributed.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(Device())


def slow_storage() -> None:
    batches = iter(DataLoader(Storage(LOST), ROWS))
    train(Device(), lambda _: next(batches))


def slow_workers() -> None:
    batches = iter(DataLoader(Storage(LOST and 2 * (LOST + WORK)), ROWS, num_workers=2))
    train(Device(), lambda _: next(batches))


def slow_saves() -> None:
    model = Device()
    train(model, after=lambda step: step % 10 == 9 and torch.save([model.state_dict(), SlowToSave()], "model.pt"))


def garbage() -> None:
    index = [[row] for row in range(500_000)]  # noqa: F841
    gc.collect()
    began = time.perf_counter()
    gc.collect()
    one = time.perf_counter() - began
    model = Device(one * (1 - SIZE) / SIZE / 2 / ROWS)
    if FIXED:
        gc.freeze()
    train(model, after=lambda step: step % 2 and gc.collect(), steps=126)


def shared_cpu() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    count = 0 if FIXED else round(SIZE / (1 - SIZE))
    others = [subprocess.Popen([sys.executable, "-I", "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        layers = nn.Sequential(nn.Linear(16, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 16))
        train(layers, lambda _: torch.randn(128, 16), steps=800)
    finally:
        for each in others:
            each.kill()


def recompiling() -> None:
    torch._dynamo.config.recompile_limit = 1000
    compiled = torch.compile(nn.Linear(16, 16), backend="aot_eager", dynamic=False)
    pause = 0.1 * (1 - SIZE) / SIZE / 2
    train(compiled, lambda step: torch.randn(ROWS + step // 2 * (not FIXED), 16), lambda _: time.sleep(pause), steps=50)


def uneven_batches() -> None:
    def batch(_: int) -> torch.Tensor:
        mean = draw.randint(56, 72)
        more = round(mean * min(0.95, SIZE / (1 - SIZE)) * draw.uniform(0.7, 1)) * draw.choice([-1, 1])
        return torch.randn(mean + (0 if FIXED else more if RANK else -more), 16)

    train(replicated(), batch)


def uneven_loading() -> None:
    def batch(_: int) -> torch.Tensor:
        seconds = 4 * WORK * SIZE / (1 - SIZE)
        time.sleep(seconds / 2 if FIXED else seconds * (draw.randrange(2) == RANK))
        return torch.randn(ROWS, 16)

    train(replicated(), batch, steps=86)


def unequal_stages() -> None:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    distributed.init_process_group("gloo")
    model = Device(2 * WORK / ROWS * (1 if FIXED else 1 + (SIZE + 0.15) * (1 if RANK else -1)))
    schedule = ScheduleGPipe(PipelineStage(model, RANK, 2, torch.device("cpu")), 8, nn.functional.mse_loss)
    train(model, passes=lambda x: schedule.step(target=x) if RANK else schedule.step(x), steps=66)


def slow_rank() -> None:
    train(replicated(), after=lambda _: time.sleep(LOST * RANK))


def slowdown() -> None:
    onset = draw.randint(90, 130)
    train(Device(), after=lambda step: time.sleep(LOST * (step >= onset)), steps=onset + 220, timed_from=onset)


globals()[PLAN["cause"]]()
if distributed.is_initialized():
    distributed.destroy_process_group()
