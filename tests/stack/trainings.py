"""Two-rank DDP trainings, each with the fault that it is named after. They go on until stdin is closed.

Each panel of the dashboards needs a run that fills it. So `slow` also leaks, and `nan` recompiles in each epoch.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

import torch
import torch._dynamo  # an optimizer would import it in every rank
from torch import distributed, nn

import otel_train
from otel_train._internal.core.facts import Memory
from otel_train._internal.runtime import runs

FAULTY_STEP = 20


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 1)

    def forward(self, ids):
        time.sleep(0.1)
        return self.head(self.embedding(ids))


class Rows(torch.utils.data.Dataset):
    def __init__(self, wait):
        self.wait = wait

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(self.wait / 4)
        return torch.ones(3, dtype=torch.long)


def slow_compiler(graph, _):
    time.sleep(0.4)
    return graph.forward


def train(fault, rank, stopping, results):
    os.environ["OTEL_TRAIN_RUN_NAME"] = fault
    distributed.init_process_group("gloo", f"file://{os.path.abspath(fault)}.store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.001), 0
    workers = {"num_workers": 1, "persistent_workers": True} if fault == "nan" else {}
    loader = torch.utils.data.DataLoader(Rows(0.08 if (fault, rank) == ("slow", 1) else 0), 4, **workers)
    torch._dynamo.config.cache_size_limit = 256
    negated, stop, leaked = torch.compile(lambda x: -x, backend=slow_compiler, dynamic=False), False, []
    while not stop:
        for ids in loader:
            steps += 1
            if steps == FAULTY_STEP and fault == "killed":
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if steps == FAULTY_STEP and (fault, rank) == ("hang", 1):
                stopping.wait()
            if fault == "nan" and steps % 10 == 5:
                negated(torch.zeros(steps))
                runs.emit.memory(Memory(1000 + rank, 3000, 2000))  # as a GPU's allocator would
            if fault == "slow":
                leaked.append(b"x" * 2**21 * (rank == 0))
                with otel_train.rollout():
                    time.sleep(0.001)
            bad = steps >= FAULTY_STEP and (fault, rank) == ("nan", 1)
            optimizer.zero_grad()
            output = model(ids).mean()
            (output - output.detach() + (float("nan") if bad else 1.0 + rank)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        with otel_train.evaluation():
            otel_train.log(accuracy=0.5)
            time.sleep(12 if (fault, steps) == ("healthy", FAULTY_STEP) else 0)
        if rank == 0:
            torch.save(model.state_dict(), f"{fault}.pt")
        distributed.broadcast(stop := torch.tensor(float(stopping.is_set())), 0)
    results.put((fault, steps))


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    stopping, results = context.Event(), context.SimpleQueue()
    ranks = [
        context.Process(target=train, args=(fault, n, stopping, results)) for fault in sys.argv[1:] for n in (0, 1)
    ]
    for process in ranks:
        process.start()
    sys.stdin.read()
    stopping.set()
    for process in ranks:
        process.join()
    print(json.dumps(dict(results.get() for process in ranks if process.exitcode == 0)))
