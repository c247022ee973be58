import os
import resource
from types import SimpleNamespace

import pytest
import torch

import otel_train
from otel_train._internal.readers.device_steps import allocator_memory


def test_the_hosts_memory_and_cpu_are_reported(finish):
    before = os.times()
    for _ in otel_train.step_iterator(range(2)):
        began = os.times().elapsed
        while os.times().elapsed < began + 0.3:
            pass
    seen, after = finish(), os.times()
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert seen.value("training.host.memory.available") < seen.value("training.host.memory.limit") <= total
    assert 2**26 < seen.value("training.process.memory.usage") <= resource.getrusage(0).ru_maxrss * 1024 * 1.1
    assert before.user + before.system < seen.value("training.process.cpu.time") <= after.user + after.system + 0.01
    assert 0 < seen.value("training.host.cpu.utilization") <= 1


@pytest.mark.parametrize(("kind", "expected"), [("cuda", (2, 10, 6, 18)), ("mps", (7, 8, None, None)), ("xla", None)])
def test_the_allocators_figures_are_those_of_the_models_devices(monkeypatch, kind, expected):
    figures = {"allocated_bytes": {"all": {"current": 1, "peak": 3}}, "reserved_bytes": {"all": {"current": 5}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: figures)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=9))
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 7)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 8)
    assert allocator_memory([torch.device(kind, 0), torch.device(kind, 1)]) == expected
