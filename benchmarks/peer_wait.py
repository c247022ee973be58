"""What timing the waits for peers costs a 100 ms step of two gloo ranks. Exits with 1 past the limit.

Rank 0 takes blocks of steps with the timing on and off, in turns. The figure is the median difference between
neighbouring blocks in the CPU time of its training thread and our background thread together.
"""

import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import sink

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.launchers import LOOPBACK, TORCHRUN

STEP_SECONDS, BLOCK_STEPS, PAIRS, LIMIT = 0.1, 10, 30, 0.002


def switch_for_the_timing():
    import gc

    from otel_train._internal.adapters.torch.distributed.peers import PeerProbe
    from otel_train._internal.runtime import runs

    (probe,) = (each for each in gc.get_objects() if type(each) is PeerProbe)

    def switch(on: bool) -> None:
        probe.on = runs.from_hooks.times_peer_waits = on
        probe._replicas.active = on and bool(probe._replicas._wrappers)

    return switch


def rank_main(layout: str) -> None:
    import torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = distributed.init_device_mesh("cpu", (2,))
        for part in *model, model:
            fully_shard(part, mesh=mesh)
    optimizer, switch = torch.optim.SGD(model.parameters(), 0.01), switch_for_the_timing()
    (ours,) = (time.pthread_getcpuclockid(each.ident) for each in threading.enumerate() if each.name == "otel-train")

    def block(on: bool) -> float:
        switch(on)
        began = time.thread_time() + time.clock_gettime(ours)
        for _ in range(BLOCK_STEPS):
            time.sleep(STEP_SECONDS)
            model(torch.ones(4, 8)).square().mean().backward()
            optimizer.step()
        return (time.thread_time() + time.clock_gettime(ours) - began) / BLOCK_STEPS

    block(True), block(False)
    pairs = [{on: block(on) for on in ((True, False), (False, True))[number % 2]} for number in range(PAIRS)]
    if distributed.get_rank() == 0:
        print(*statistics.quantiles([pair[True] - pair[False] for pair in pairs]))
    distributed.destroy_process_group()


def main() -> int:
    medians = []
    with sink.endpoint() as url:
        for layout in "ddp", "fsdp":
            command, environment = sink.instrumented(
                url, [*TORCHRUN, __file__, layout], **LOOPBACK, OMP_NUM_THREADS="1"
            )
            low, median, high = map(float, subprocess.check_output(command, env=environment).split())
            print(f"  {layout}: {median * 1e6:.0f} µs a step, {median / STEP_SECONDS:.2%}", end="")
            print(f"; quartiles {low * 1e6:.0f} and {high * 1e6:.0f}", flush=True)
            medians.append(median)
    return int(max(medians) > LIMIT * STEP_SECONDS)


if __name__ == "__main__":
    sys.exit(rank_main(sys.argv[1]) if sys.argv[1:] else main())
