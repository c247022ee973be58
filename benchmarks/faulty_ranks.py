"""The PyTorch subject of faults.py: two DDP ranks with loader workers, which know nothing of otel-train.

For each plan on stdin it prints the ranks' process ids, and then their exit codes. They are forked, so that PyTorch
is imported once for all jobs, and they leave through the interpreter's own exit.
"""

import gc
import hashlib
import importlib
import json
import os
import random
import signal
import sys

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANKS = 2


class Noisy(Dataset):
    def __len__(self) -> int:
        return 160

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randn(4) + random.random(), torch.tensor([index / 160])


def train(rank: int, steps: int, workers: int, persistent: bool, ending: str, culprit: int, handles: bool) -> None:
    """After each step it logs a digest of the weights."""
    stopping, dropped = [], []
    # Python drops a Ctrl-C that lands in a fork handler or a finalizer.
    sys.unraisablehook = lambda report: dropped.append(report.exc_value)
    if handles:
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer, sampler = torch.optim.Adam(model.parameters()), DistributedSampler(Noisy())
    loader = DataLoader(Noisy(), 2, sampler=sampler, num_workers=workers, persistent_workers=persistent)
    number = 0
    with open(f"weights-{rank}", "w") as log:
        while True:
            sampler.set_epoch(number)
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                number += 1
                weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
                print(hashlib.sha256(repr(weights).encode()).hexdigest(), file=log, flush=True)
                if interrupts := [each for each in dropped if isinstance(each, KeyboardInterrupt)]:
                    raise interrupts[0]
                if number == steps and rank == culprit and ending == "exception":
                    raise ValueError
                if number == steps and rank == culprit and ending == "exit":
                    sys.exit(3)
                distributed.all_reduce(
                    is_over := torch.tensor(len(stopping) + (number == steps and ending == "normal"))
                )
                if is_over:
                    return
            torch.save(model.state_dict(), f"latest-{rank}.pt")


def become_rank(rank: int, folder: str) -> None:
    os.setsid()  # so that a signal can be sent to its workers too
    os.chdir(folder)
    place = {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(place, OTEL_TRAIN_DIR=os.path.join(folder, "records"))
    os.dup2(os.open(f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it is ignored in a background job
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def main() -> None:
    sys.modules["triton"] = None  # it is slow to unload
    importlib.import_module("torch._dynamo")  # an optimizer would, in each rank
    torch.set_num_threads(1)
    gc.freeze()
    for line in iter(sys.stdin.readline, ""):
        folder, plan = json.loads(line)
        ranks = []
        for rank in range(RANKS):
            if not (child := os.fork()):
                become_rank(rank, folder)
                train(rank, **plan)
                distributed.destroy_process_group()
                return
            ranks.append(child)
        print(json.dumps(ranks), flush=True)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]) for rank in ranks]), flush=True)


if __name__ == "__main__":
    main()
