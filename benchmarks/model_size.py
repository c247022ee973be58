"""What the hook on a model's call costs, by the model. Exits with 1 if it grows by half from 5 layers to 2,000.

Two processes differ by more than that, so here the hook is put on and taken off in one, every few steps.
"""

import random
import statistics
import subprocess
import sys
import time

import sink

MAX_GROWTH = 1.5
WARM_UP_STEPS, PAIRS, STEPS = 40, 150, 2


def added_microseconds(name: str) -> list[float]:
    import torch
    from models import MODELS, WIDTH

    torch.set_num_threads(1)
    model, inputs, ours = MODELS[name](), torch.randn(8, WIDTH), torch.nn.Module.__call__
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def forward_time() -> float:
        began = time.thread_time()
        outputs = model(inputs)
        seconds = time.thread_time() - began
        optimizer.zero_grad()
        outputs.sum().backward()
        optimizer.step()
        return seconds * 1e6

    for _ in range(WARM_UP_STEPS):
        forward_time()
    differences, order = [], random.Random(0)
    for _ in range(PAIRS):
        times = {}
        for call in order.sample([ours, ours.__wrapped__], k=2):
            torch.nn.Module.__call__ = call
            forward_time()  # the switch has emptied the interpreter's caches
            times[call] = statistics.mean(forward_time() for _ in range(STEPS))
        differences.append(times[ours] - times[ours.__wrapped__])
    torch.nn.Module.__call__ = ours
    return differences


def measure() -> int:
    from models import MODELS

    medians = {}
    for name in MODELS:
        low, medians[name], high = statistics.quantiles(added_microseconds(name))
        print(f"  {name:<14}{medians[name]:6,.0f} µs, with quartiles of {low:,.0f} and {high:,.0f}", flush=True)
    return int(medians["frozen-2000"] > MAX_GROWTH * medians["frozen-5"])


def main() -> int:
    with sink.endpoint() as url:
        command, environment = sink.instrumented(url, [__file__, "measure"])
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(measure() if sys.argv[1:] else main())
