"""A DDP training for the Slurm recipe. Its argument says what happens to it at step 10 of its first attempt."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

fault, is_first = sys.argv[1], "SLURM_RESTART_COUNT" not in os.environ
if fault == "array":
    fault = ["raise", "wait"][int(os.environ["SLURM_ARRAY_TASK_ID"])]
distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, 100_000 if is_first else 30):
    if step == 10 and is_first and distributed.get_rank() == 1:
        Path(f"training-{os.environ['SLURM_JOB_ID']}").touch()
        if fault == "raise":
            raise ValueError
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600 * (fault == "hang"))
    optimizer.zero_grad()
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.2)
distributed.destroy_process_group()
