"""The files are laid out as the kernel's documentation of each version has them."""

import os

import psutil
import pytest

from otel_train._internal.core.health.memory_growth import MemoryUse, MemoryWatch
from otel_train._internal.hardware import host
from otel_train._internal.hardware.host import ControlGroup
from otel_train._internal.schema import catalog

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/memory.max": 100 * MIB,
    "sys/fs/cgroup/job/memory.current": 70 * MIB,
    "sys/fs/cgroup/job/memory.stat": f"anon 1\nactive_file {4 * MIB}\ninactive_file {6 * MIB}",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
    "sys/fs/cgroup/job/cpu.stat": "usage_usec {microseconds}",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"active_file 0\ntotal_active_file {4 * MIB}\ntotal_inactive_file {6 * MIB}",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50_000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
    "sys/fs/cgroup/cpu/cpuacct.usage": "{microseconds}000",
}


def lay_out(root, files, microseconds):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n".format(microseconds=microseconds))


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_the_figures_are_those_of_the_jobs_limits(tmp_path, monkeypatch, files):
    lay_out(tmp_path, files, 1_000_000)
    monitor = host.HostMonitor(ControlGroup(tmp_path))
    for now, microseconds in (100, 1_000_000), (110, 5_000_000):
        lay_out(tmp_path, files, microseconds)
        with monkeypatch.context() as patch:
            patch.setattr(host.time, "monotonic", lambda now=now: now)
            found = monitor.read()
    assert (found[catalog.HOST_MEMORY_LIMIT], found[catalog.HOST_MEMORY_AVAILABLE]) == (100 * MIB, 40 * MIB)
    assert found[catalog.HOST_CPU_UTILIZATION] == pytest.approx(4 / (10 * 0.5))


def test_with_no_limit_they_are_the_machines_and_those_of_the_allowed_cores(tmp_path, monkeypatch):
    monitor, times = host.HostMonitor(ControlGroup(tmp_path)), psutil.cpu_times()
    nothing = type(times)(*[0] * len(times))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1}, raising=False)
    for seconds in 0, 10:
        cores = [nothing._replace(idle=seconds), nothing._replace(user=0.9 * seconds, idle=0.1 * seconds)]
        monkeypatch.setattr(psutil, "cpu_times", lambda percpu, cores=cores: cores)
        found = monitor.read()
    assert found[catalog.HOST_CPU_UTILIZATION] == pytest.approx(0.9)
    assert found[catalog.HOST_MEMORY_LIMIT] == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("loader", "others", "warned_at"),
    [
        (lambda n: 20 * n, lambda n: 0, [16]),  # 500 + 20 n passes 800
        (lambda n: 400 * (n > 3), lambda n: 0, []),
        (lambda n: 0, lambda n: 20 * n, []),
        (lambda n: 10 * n, lambda n: 0, []),
    ],
    ids=["a leak", "one jump", "a neighbour's leak", "far from the limit"],
)
def test_memory_that_keeps_growing_near_the_limit_gets_one_warning(loader, others, warned_at):
    watch = MemoryWatch()
    uses = [MemoryUse(1000 * MIB, (500 - loader(n) - others(n)) * MIB, 300 * MIB, loader(n) * MIB) for n in range(24)]
    found = [growth for n, use in enumerate(uses) if (growth := watch.add(use, n, n))]
    assert [each.step_number for each in found] == warned_at
    assert all("has grown by 320 MiB, mostly in its loader workers" in each.describe(0) for each in found)
