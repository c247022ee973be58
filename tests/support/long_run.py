"""A long run that has more of everything than its record may hold."""

import random

from support.fake_record import FakeRank

from otel_train._internal.core.speed.leaks import Usage
from otel_train._internal.core.speed.lines import Place
from otel_train._internal.hardware import nvml
from otel_train._internal.hardware.gpus import GpuSample
from otel_train._internal.schema import catalog

DAY = 86_400
PLACES = [Place("/scratch/project/experiments/trainer/loop.py", n, "train_one_epoch", "other") for n in range(40)]


def gpu_reading(chance):
    figures = [nvml.Figure(metric) for metric in catalog.METRICS if metric.name.startswith("hw.")]
    figures += [nvml.Figure(catalog.GPU_THROTTLED, (catalog.THROTTLE_REASON, each)) for each in nvml.THROTTLE_BITS]
    return GpuSample("GPU-00000000-1111-2222-3333-444444444444", "NVIDIA H100", {each: chance() for each in figures})


def write_long_run(records, days, **identity):
    """The file's size after each half day.

    Every 4 s it has a step, an epoch, an evaluation and a checkpoint, and every minute 200 logged values.
    """
    chance, chance_place = random.Random(0).random, random.Random(0).choice
    settings = {"total_steps": 10**9, "flops_per_step": 1.234567891e15, "peak_flops": 989e12, "price_per_hour": 2.49}
    fake = FakeRank(
        records, start_step=10**8, samples_per_step=12_345, tokens_per_step=12_345_678, **settings, **identity
    )
    fake.gauges.gpus = lambda: [gpu_reading(chance)]
    fake.run.speed.steps.is_on = True
    sizes, (_, began) = [], fake.spend(123.456)
    while len(sizes) < days * 2:
        fake.data = fake.new_pass()
        fake.evaluate(0.3 + chance() / 10)
        fake.checkpoint("/scratch/project/experiments/run/checkpoints/latest.pt", 0.3 + chance() / 10, size=10**10)
        if fake.run.steps.count % 15 == 0:
            fake.log({f"validation/metric_{index}": chance() for index in range(200)})
        fake.emit.gradient_norm(chance(), False)
        loss = 2 + chance() / 10 + 50 * (chance() < 0.02)  # a spike about every three minutes
        fake.run.speed.lines.waiting.append((fake.now + 1, 3.5, chance_place(PLACES)))
        if fake.run.steps.count % 150 == 0:
            fake.run.speed.add_memory(Usage(fake.run.steps.count, *(int(2**36 + chance() * 2**20) for _ in range(4))))
        fake.train(1, 2.5 + chance() / 10, loss, data=0.3 + chance() / 10, other=0.3 + chance() / 10)
        if fake.now - began >= (len(sizes) + 1) * DAY / 2:
            sizes.append(fake.path.stat().st_size)
    fake.end()
    return sizes
