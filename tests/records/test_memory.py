"""What memory holds, why an allocation failed, and leaks, on a fake clock."""

import math

import pytest
from support.fake_record import report_of

from otel_train._internal.core.facts import Memory, MemoryParts
from otel_train._internal.core.speed.leaks import Usage
from otel_train._internal.schema import catalog

pytestmark = pytest.mark.any_release
MIB, GIB = 2**20, 2**30
# The sentence of `CUDACachingAllocator.cpp`.
MESSAGE = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 80.00 GiB of which 512.00 MiB is free. "
    "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("figures", "words", "advice"),
    [
        (("2.00 GiB", "60.00 GiB", "19.00 GiB"), "Fragmentation: 19 GiB was unused", "expandable_segments"),
        (("600.00 MiB", "78.00 GiB", "700.00 MiB"), "was full, not fragmented", "Halve the batch"),
        (("30.00 GiB", "60.00 GiB", "19.00 GiB"), "was full, not fragmented", "Halve the batch"),
        (("2.00 GiB", "20.00 GiB", "0 bytes"), "59.5 GiB of the device was held outside", "nvidia-smi"),
    ],
)
def test_an_out_of_memory_finding_has_the_parts_the_batch_and_what_the_allocator_says(rank, figures, words, advice):
    fake, parts = rank().train(3), MemoryParts(2 * GIB, 2 * GIB, 4 * GIB, False, [(8, 4096)])
    fake.emit.out_of_memory(fake.now, MESSAGE.format(*figures), Memory(18 * GIB, 79 * GIB, 60 * GIB), parts)
    fake.end("failed", "OutOfMemoryError")
    found = report_of()["verdict"]
    assert "Of that: weights 2 GiB, gradients 2 GiB, optimizer state 4 GiB, the rest 10 GiB" in found["evidence"]
    assert "The model's latest inputs had the shapes [8, 4096]" in found["evidence"]
    assert (words in found["evidence"][-2], advice in found["advice"]) == (True, True)


def using(fake, process=lambda _: 0, mapped=None, loader=lambda _: 0, device=lambda _: 0):
    for step in range(20, 401, 20):
        fake.train(20, data=0.01)
        held = (GIB + int(each(step)) for each in (process, mapped or process, loader, device))
        fake.run.speed.add_memory(usage := Usage(step, *held))
        fake.emit.memory(Memory(usage.device, 70 * GIB, usage.device + 10 * GIB, 80 * GIB))
    return fake.end()


def test_a_leak_on_a_device_has_its_rate_and_the_step_at_which_the_peak_no_longer_fits(rank):
    fake = using(rank(), device=lambda step: step * 16 * MIB)
    report = report_of()
    assert report["verdict"]["headline"] == "Memory leak: 16 MiB more in each step"
    assert (report["memory"]["growth_per_step"], report["memory"]["runs_out_at_step"]) == (16 * MIB, 69 * 1024 / 16)
    assert list(fake.run.speed.announced) == [catalog.MEMORY_LEAK_EVENT]


def test_the_parts_are_exported_only_while_a_leak_stands_and_its_check_runs(rank):
    def parts(fake):
        found = (each for each in fake.tick().gauges.points() if each[0] is catalog.MODEL_MEMORY)
        return {tuple(own.values()): size for _, size, own in found if size is not None}

    level, leaking = rank(), rank(id="b")
    for fake, rate in (level, 0), (leaking, 16 * MIB):
        fake.emit.memory_parts(MemoryParts(2 * GIB, GIB, None, False))
        for step in range(20, 401, 20):
            fake.train(20).run.speed.add_memory(Usage(step, GIB, GIB, 0, GIB + step * rate))
    assert (parts(level), parts(leaking)) == ({}, {("weights", "device"): 2 * GIB, ("gradients", "device"): GIB})
    leaking.run.detectors.speed.failure = "it was switched off"
    assert parts(leaking) == {}


def test_a_leak_that_begins_late_in_one_ranks_loader_names_that_rank(rank):
    using(rank(ranks=2))
    using(rank(rank=1, ranks=2), loader=lambda step: max(0, step - 270) * MIB)
    found = report_of()["verdict"]
    assert (found["kind"], found["ranks"], found["evidence"][0][:18]) == ("memory_leak", [1], "The loader workers")


NO_LEAK = {
    "a cache that is full": {"process": lambda step: min(step, 300) * MIB},
    "one jump": {"process": lambda step: GIB * (step > 300)},
    "freed after each epoch": {"process": lambda step: (step - 1) % 200 * 4 * MIB},
    "an allocator that settles": {"process": lambda step: (1 - math.exp(-step / 120)) * GIB},
    "a buffer of a fixed size": {"process": lambda step: step * MIB, "mapped": lambda _: GIB},
    "a little": {"process": lambda step: step * 10_000},
}


@pytest.mark.parametrize("held", NO_LEAK.values(), ids=NO_LEAK)
def test_memory_that_does_not_grow_steadily_is_no_leak(rank, held):
    using(rank(), **held)
    assert report_of()["checks"]["memory_leak"]["status"] == "passed"


def test_memory_that_grows_while_compilation_goes_on_is_put_down_to_that(rank):
    fake = rank()
    for step in range(1, 101):
        fake.emit.compilation(*fake.spend(1), None)
        fake.train(1).run.speed.add_memory(Usage(step, *[GIB + step * 8 * MIB] * 2, 0, 0))
    fake.end()
    report = report_of()
    assert (report["verdict"]["kind"], report["findings"]) == ("compile_bound", [])
    assert report["checks"]["memory_leak"] == {
        "status": "not_checked",
        "reason": "it may come from compilation that goes on",
    }


def test_with_too_few_readings_a_leak_is_not_ruled_out(rank):
    rank().train(100).end()
    assert report_of()["checks"]["memory_leak"]["status"] == "not_checked"
