"""Readings from an accelerator, with stand-ins for its events and tensors. Waiting for a meta tensor raises."""

import gc
from types import SimpleNamespace

import pytest
import torch
from support.monitoring import eventually
from support.training import model_and_optimizer, step

import otel_train
from otel_train._internal.adapters.torch import devices
from otel_train._internal.adapters.torch.optim import backward, scalers
from otel_train._internal.core import facts
from otel_train._internal.readers import device_clock, device_steps, tensors
from otel_train.instrumentation.torch import TorchInstrumentor


class Event:
    done = False

    def query(self):
        return self.done


def test_values_are_taken_when_the_device_has_delivered_them_and_not_before(finish, monkeypatch):
    queued = []

    def start_copy(_):
        queued.append((Event(), torch.tensor(-1.0)))
        return queued[-1]

    def deliver(number):
        event, copy = queued[number]
        copy.fill_(number + 1)
        event.done = True

    monkeypatch.setattr(tensors, "start_copy", start_copy)
    train = otel_train.traced_step(lambda: torch.empty((), device="meta"))
    for number in range(6):
        train()
        if number >= 3:
            deliver(number - 3)
    for number in range(3, 6):
        deliver(number)
    assert finish().step_values("training.loss") == [1, 2, 3, 4, 5, 6]


def test_a_device_that_cannot_be_read_freely_gives_no_loss(finish):
    otel_train.traced_step(lambda: torch.empty((), device="meta"))()
    seen = finish()
    assert (seen.value("training.steps"), seen.value("training.loss")) == (1, None)


@pytest.fixture
def work(finish, monkeypatch):
    """Puts PyTorch's hooks on a device, whose clock the function moves by so many milliseconds."""
    clock = SimpleNamespace(milliseconds=0)

    class TimedEvent(Event):
        done = True

        def __init__(self, _):
            self.at = clock.milliseconds

        def elapsed_time(self, later):
            return later.at - self.at

    def work(milliseconds):
        clock.milliseconds += milliseconds

    monkeypatch.setattr(device_clock, "record", TimedEvent)
    monkeypatch.setattr(device_steps, "allocator_memory", lambda _: facts.Memory(1, 3, 2))
    monkeypatch.setattr(devices, "accelerators_among", lambda _: [torch.device("cuda", 0)])
    monkeypatch.setattr(devices, "describe", lambda _: facts.Devices("NVIDIA L4", accelerated=True))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    TorchInstrumentor().instrument()
    yield work
    TorchInstrumentor().uninstrument()


def test_backward_passes_with_no_update_do_not_pile_up(finish, work, live, monkeypatch):
    class Arrived(Event):
        done = True

    def read_as_on_a_device(tensor):
        return tensors.read(torch.empty((), device="meta"))

    monkeypatch.setattr(tensors, "start_copy", lambda _: (Arrived(), torch.tensor(0.5)))
    monkeypatch.setattr(backward, "function_mode_is_on", lambda: True)  # which takes it past its shortcut for a CPU
    monkeypatch.setattr(scalers, "read", read_as_on_a_device)
    model, optimizer = model_and_optimizer()
    step(model, optimizer)

    def make_passes(count):
        for _ in range(count):
            model(torch.ones(4, 8)).sum().backward()
        live()

    def objects():
        """Not the SDK's: its first export may come at any moment."""
        gc.collect()
        kinds = [type(each) for each in gc.get_objects()]
        return sum(issubclass(kind, Event) or str(kind.__module__).startswith("otel_train") for kind in kinds)

    make_passes(1000)  # by now, the marks of a timed step have reached their limit
    before = objects()
    make_passes(2000)
    # The thread that samples stacks may hold a frame for a moment, and with it the latest facts.
    assert eventually(lambda: objects() - before < 500, 10)
    optimizer.step()
    assert finish().step_values("training.loss") == [0.5, 0.5 * 3000]


def test_steps_and_phases_are_timed_by_the_devices_events(finish, work):
    model, optimizer = model_and_optimizer()
    model.register_forward_hook(lambda *_: work(30))
    model[0].weight.register_hook(lambda _: work(60))
    optimizer.register_step_pre_hook(lambda *_: work(10))
    for _ in range(12):
        step(model, optimizer)
    seen = finish()
    assert seen.value("training.step.throughput") == pytest.approx(10)
    timed = seen.spans("training.step")[1]
    assert [timed[f"training.step.time.{phase}"] for phase in ("forward", "backward", "optimizer")] == [
        0.03,
        0.06,
        0.01,
    ]
    assert [seen.value(f"training.memory.{name}") for name in ("allocated", "reserved", "peak")] == [1, 3, 2]
    assert sum(seen.phases.values()) == pytest.approx(seen.value("training.run.elapsed_time"))


def test_a_count_from_whole_tensors_waits_for_their_copies(monkeypatch):
    event = Event()
    monkeypatch.setattr(tensors, "start_copy", lambda each: (event, torch.ones(each.shape)))
    value = tensors.computed(lambda left, right: float((left + right).sum()), *torch.empty(2, 3, device="meta"))
    tensors.collect()
    assert not value.poll()
    event.done = True
    tensors.collect()
    assert (value.poll(), value.value) == (True, 6)
