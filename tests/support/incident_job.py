"""A training of real gloo ranks, with the fault that a plan describes. Sleeping stands for a device's work."""

import contextlib
import ctypes
import itertools
import os
import random
import signal
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed, nn

WORK_SECONDS = 0.006  # in each of five places of a step
PHASES = "data", "forward", "backward", "optimizer", "other"
HANGS = (
    "hang",
    "hang_in_setup",
    "hang_before_joining",
    "hang_after_loop",
    "freeze",
    "hold_gil",
    "run_out",
    "extra_barrier",
)


class Plan(NamedTuple):
    fault: str = "none"
    ranks: int = 3
    layout: str = "ddp"  # or fsdp, or pipeline
    culprits: tuple[int, ...] = ()
    phase: str | None = None
    step: int = 12  # at which the fault begins
    last_step: int | None = None  # of a slowdown
    steps: int = 70
    slowdown: float = 1.0  # as a share of the healthy step
    pause: float = 10.0  # the seconds of rank 0's long save or evaluation
    jitter: float = 0.0  # the most by which a rank's work varies from step to step, as a share
    neighbours: int = 0  # busy processes beside the job
    ended_by: str = "SIGTERM"  # if it hangs
    name: str | None = None  # the run's
    lasts: float | None = None  # the seconds after the fault at which it is stopped, whatever the report says
    work: float = WORK_SECONDS
    port: int | None = None  # on which its first rank is scraped


def right_verdict(plan):
    kind, phase = {
        "slow": ("straggler", plan.phase),
        "hang": ("stalled", plan.phase),
        "hang_in_setup": ("stalled", "startup"),
        "hang_before_joining": ("stalled", "startup"),
        **dict.fromkeys(["hang_after_loop", "freeze", "hold_gil"], ("stalled", None)),
        **dict.fromkeys(["run_out", "extra_barrier", "leave"], ("desynchronized", None)),
        "nan": ("diverged", None),
        **dict.fromkeys(["kill", "segfault"], ("killed", None)),
        "raise": ("failed", None if plan.phase == "other" else plan.phase),
        "raise_in_setup": ("failed", "startup"),
        **dict.fromkeys(["bypass", "never_sync", "own_rate", "no_wrapper"], ("replicas_differ", None)),
    }.get(plan.fault, ("healthy", None))
    return {"kind": kind, "ranks": sorted(plan.culprits), "phase": phase}


class Job:
    def __init__(self, plan, rank):
        self.plan, self.rank, self.number = plan, rank, 0
        self.fault = plan.fault if rank in plan.culprits else None
        self.ends, self.chance = [], random.Random(rank)

    def work(self, phase):
        plan, seconds = self.plan, self.plan.work * (1 + self.chance.uniform(-1, 1) * self.plan.jitter)
        if phase == plan.phase and plan.step <= self.number <= (plan.last_step or plan.steps):
            if self.fault == "slow":
                before = self.ends[3 : plan.step - 1]
                seconds += plan.slowdown * statistics.median(b - a for a, b in itertools.pairwise(before))
            elif self.fault == "hang":
                hang()
            elif self.fault == "raise":
                raise ValueError("a bad batch")
        time.sleep(seconds)

    def between_steps(self):
        plan, fault = self.plan, self.fault if self.number == self.plan.step else None
        if signal_name := {"freeze": "SIGSTOP", "kill": "SIGKILL"}.get(fault):
            os.kill(os.getpid(), getattr(signal, signal_name))
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "hold_gil":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # which would end the sleep
            ctypes.PyDLL(None).sleep(3600)
        elif fault == "extra_barrier":
            distributed.barrier()
        elif plan.fault in ("long_save", "long_evaluation") and self.number == plan.step:
            if self.rank == 0 and plan.fault == "long_save":
                torch.save(SlowToSave(plan.pause), "slow.pt")
            elif self.rank == 0:
                evaluate(plan.pause)
            if plan.step % 2:  # or else the others wait in their next step
                distributed.barrier()


def mark_fault():
    """For whoever times the alerts."""
    with contextlib.suppress(FileExistsError):
        Path("fault").touch(exist_ok=False)


def hang():
    time.sleep(3600)


class SlowToSave(NamedTuple):
    seconds: float

    def __reduce_ex__(self, _):
        time.sleep(self.seconds)
        return int, ()


@torch.no_grad()
def evaluate(seconds):
    model = nn.Linear(16, 1).eval()
    for batch in torch.utils.data.DataLoader(torch.ones(10, 16)):
        time.sleep(seconds / 10)
        model(batch)


class Layer(nn.Linear):
    def __init__(self, job, repeats=1):
        super().__init__(16, 16)
        self.job, self.repeats = job, repeats
        self.register_buffer("offset", torch.zeros(16))  # DDP then waits in the forward pass too

    def forward(self, x):
        for _ in range(self.repeats):
            self.job.work("forward")
        y = super().forward(x) + self.offset
        if self.job.fault == "nan" and self.job.number == self.job.plan.step:
            y = y * float("nan")
        if y.requires_grad:
            y.register_hook(lambda _: self.job.work("backward"))
        return y


class Rows(torch.utils.data.Dataset):
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return self.job.plan.steps * self.job.plan.ranks

    def __getitem__(self, index):
        self.job.number += 1
        if self.job.number == self.job.plan.step:
            mark_fault()
        self.job.work("data")
        return torch.randn(8, 16, generator=torch.Generator().manual_seed(index))


def train(plan, rank):
    job = Job(plan, rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if plan.fault.endswith(("joining", "setup")):
        mark_fault()
    if job.fault == "hang_before_joining":
        hang()
    distributed.init_process_group("gloo")
    if job.fault == "hang_in_setup":
        hang()
    if job.fault == "raise_in_setup":
        raise KeyError("lr")
    # A pipeline's stages have more and more work.
    model = nn.Sequential(nn.Linear(16, 16), Layer(job, 1 + rank * (plan.layout == "pipeline")), nn.Linear(16, 16))
    learn, model = learner(plan, rank, model)
    optimizer = torch.optim.SGD(model.parameters(), 0.3 if job.fault == "own_rate" else 0.1)
    optimizer.register_step_post_hook(lambda *_: job.work("optimizer"))
    sampler = torch.utils.data.DistributedSampler(Rows(job))
    for batch in torch.utils.data.DataLoader(sampler.dataset, None, sampler=sampler):
        if job.fault in ("run_out", "leave") and job.number == plan.step:
            break
        job.between_steps()
        optimizer.zero_grad()
        learn(batch)
        optimizer.step()
        job.work("other")
        job.ends.append(time.perf_counter())
    if job.fault == "hang_after_loop":
        hang()
    if job.fault != "leave":
        distributed.barrier()
    distributed.destroy_process_group()


def learner(plan, rank, model):
    """The forward and backward pass of a batch, and the model to optimize."""
    if plan.layout == "pipeline":
        from torch.distributed import pipelining

        stage = pipelining.PipelineStage(model, rank, plan.ranks, torch.device("cpu"))
        schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        return lambda batch: schedule.step(*[batch] * (rank == 0), target=batch), model
    if plan.layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = distributed.init_device_mesh("cpu", (plan.ranks,))
        for part in *model, model:
            fully_shard(part, mesh=mesh)
    elif plan.fault != "no_wrapper":
        model = nn.parallel.DistributedDataParallel(model)

    def learn(batch):
        with model.no_sync() if plan.fault == "never_sync" else contextlib.nullcontext():
            loss = nn.functional.mse_loss((model.module if plan.fault == "bypass" else model)(batch), batch)
            loss.backward()
        if plan.fault == "bypass":  # for logging, so that the ranks do take part in collectives
            distributed.all_reduce(loss.detach())

    return learn, model
