"""The time that counting FLOPs adds to a run whose batches keep changing shape, and whether the count is right.

Two processes train a 12-layer transformer on the same batches, a step each in turn, one of them with the hooks on.
So the difference holds all that they cost. Exits with 1 if it is over 1 s and 1%, or the count is off by 1%.
"""

import random
import sys
import time

import sink

LAYERS, WIDTH, STEPS = 12, 16, 500


def shapes() -> list[tuple[int, int]]:
    chance = random.Random(0)
    return [(chance.choice([1, 2]), chance.randint(2, 100)) for _ in range(STEPS)]


def train() -> None:
    import torch

    from otel_train._internal.runtime import runs

    torch.set_num_threads(1)
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for shape, _ in zip(shapes(), sys.stdin, strict=False):
        began = time.thread_time()
        model(torch.randn(*shape, WIDTH, requires_grad=True)).sum().backward()
        optimizer.step()
        print(time.thread_time() - began, flush=True)
    time.sleep(1.5)
    print(runs.current.core.tally.totals.flops)


def main() -> int:
    with sink.endpoint() as url:
        processes = [sink.launch(url, [__file__, "train"], **variables) for variables in (sink.HOOKS_OFF, {})]
        seconds = [0.0, 0.0]
        for _ in range(STEPS):
            for index, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                seconds[index] += float(process.stdout.readline())
        _, counted = (float(process.communicate()[0]) for process in processes)
    by_hand = sum(LAYERS * 6 * rows * length * (8 * WIDTH + 2 * length) * WIDTH for rows, length in shapes())
    bare, added = seconds[0], seconds[1] - seconds[0]
    print(f"{STEPS} steps of {len(set(shapes()))} shapes took {bare:.1f} s, and {added:.2f} s more with the hooks")
    print(f"counted FLOPs are {counted / by_hand:.2%} of the hand count")
    return int(added > max(1.0, bare / 100) or abs(counted / by_hand - 1) > 0.01)


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] else main())
