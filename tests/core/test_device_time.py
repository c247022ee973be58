"""A host that runs ahead of its device, on a fake clock."""

import pytest
from support.fake_run import FakeRun

from otel_train._internal.core import facts
from otel_train._internal.core.intervals import Step

approx = pytest.approx
GPU = facts.Devices("NVIDIA L4", accelerated=True)
WORK = {"forward": 0.025, "backward": 0.06, "optimizer": 0.015}


class Device:
    """Takes 0.1 s for each step, once the host has queued it."""

    def __init__(self):
        self.fake = FakeRun()
        self.data = self.fake.new_pass()
        self.done = self.fake.now

    def step(self, wait=0.0, timed=False, work=WORK):
        fake, before = self.fake, self.done
        fake.fetch(self.data, wait)
        fake.forward(devices=GPU)
        fake.backward()
        self.done = max(before, fake.now) + 0.1
        times = facts.DeviceTimes()
        times.ready, times.value, times.lag = True, self.done - before, self.done - fake.now
        times.phases = {**work, "data": times.value - 0.1} if timed else None
        fake.emit.device_times(times)
        fake.update()
        return times

    def wait(self):
        return self.done - self.fake.now


def test_steps_that_return_at_once_take_the_devices_time():
    device = Device()
    for number in range(100):
        device.step(wait=0.001, timed=number < 3)
    device.fake.spend(device.wait())
    figures = device.fake.finish()
    assert figures.overall.steps == approx(10)
    assert [figures.phases[phase] for phase in WORK] == approx([2.5, 6.0, 1.5], rel=0.01)
    assert figures.phases.get("data", 0) < 0.01
    assert sum(figures.phases.values()) == approx(figures.elapsed)
    assert [step.seconds["backward"] for step in device.fake.records(Step)[1:5]] == [0.06, 0.06, 0, 0]


def test_a_checkpoint_that_waits_for_the_device_leaves_the_rate_right():
    device = Device()
    for number in range(1, 101):
        device.step()
        if number % 10 == 0:
            device.fake.save(device.wait() + 5)
    figures = device.fake.finish()
    assert figures.overall.steps == approx(10)
    assert sum(figures.phases.values()) == approx(figures.elapsed)


def test_a_wait_for_data_counts_where_the_device_waited_too():
    device = Device()
    for number in range(50):
        device.step(wait=5.0 if number == 30 else 0.05, timed=number < 3)
        device.fake.spend(device.wait() - 0.05)
    assert device.fake.figures().phases["data"] == approx(5, abs=0.15)


def test_a_step_is_counted_in_the_rates_only_once_its_time_has_arrived():
    device = Device()
    for _ in range(10):
        device.step()
    for _ in range(10):
        device.step().ready = False
    assert device.fake.figures().recent.steps == approx(10)


def test_the_devices_wait_for_the_all_reduce_is_a_part_of_backward_and_the_hosts_is_ignored():
    device = Device()
    device.fake.emit.peer_wait(*device.fake.spend(0.001), None)
    assert device.step().phases is None
    assert device.fake.figures().peer_wait is None
    for number in range(1, 100):
        times = device.step(timed=number < 3, work={**WORK, "backward": 0.04, facts.PEER_WAIT: 0.02})
    device.fake.spend(times.lag)
    figures = device.fake.finish()
    assert (figures.peer_wait, figures.phases["backward"]) == approx((2.0, 6.0), rel=0.02)
    assert [step.peer_wait for step in device.fake.records(Step)[:4]] == [None, 0.02, 0.02, None]
