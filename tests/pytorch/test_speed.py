"""The lines, the compilations and the memory of real trainings. `benchmarks/hot_lines.py` measures the shares."""

import gc
import os
import sys
import time

import pytest
import torch
from support.reports import every_finding
from support.training import learn, model_and_optimizer, step
from torch import nn
from torch.utils.data import DataLoader

import otel_train
from otel_train._internal.adapters.torch.compilations import shown_reason
from otel_train._internal.compat import switching
from otel_train._internal.host import stacks
from otel_train._internal.host.sampling.places import Places

NAP = 0.02


def until_sampled():
    deadline = time.monotonic() + 2.2
    while time.monotonic() < deadline:
        yield


def nap():
    time.sleep(NAP)


def spin():
    sum(range(1_500_000))


class Napping(nn.Linear):
    def forward(self, x):
        time.sleep(NAP / 2)
        return super().forward(x)


class NappingSGD(torch.optim.SGD):
    def step(self):
        time.sleep(NAP / 2)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, _):
        time.sleep(5 * NAP)
        return torch.ones(8)


@pytest.mark.parametrize("work", [nap, spin])
def test_a_line_between_the_model_and_the_backward_pass_is_named_and_is_no_forward_time(report, work):
    optimizer, spent = NappingSGD((model := Napping(8, 1)).parameters()), 0.0
    for _ in until_sampled():
        loss, began = model(torch.ones(8)).sum(), time.perf_counter()
        work()
        spent += time.perf_counter() - began
        learn(optimizer, loss)
    found = report()
    first, functions = found["hot_lines"][0], {each["function"] for each in found["hot_lines"]}
    assert (first["file"], first["line"], first["phase"]) == (__file__, work.__code__.co_firstlineno + 1, "other")
    assert functions.isdisjoint({"forward", "step"})
    assert found["phase_seconds"]["other"] >= spent
    assert found["checks"]["input_bound"]["status"] == "not_checked"


@pytest.mark.skipif(sys.platform != "linux", reason="a worker's stack is read from /proc")
def test_a_wait_for_a_loaders_worker_is_charged_to_the_workers_line(report):
    (model, optimizer), batches = model_and_optimizer(), iter(DataLoader(Rows(), num_workers=1))
    for _ in until_sampled():
        step(model, optimizer, next(batches))
    found = report()
    assert (found["hot_lines"][0]["function"], found["hot_lines"][0]["phase"]) == ("__getitem__", "data")
    assert every_finding(found)["input_bound"]["location"].endswith("in __getitem__")


def test_the_sampler_can_be_switched_off(finish, monkeypatch):
    monkeypatch.setattr("otel_train._internal.runtime.watching.Sampler", lambda *_: pytest.fail("it was made"))
    otel_train.init(skip_checks="hot_lines")
    step(*model_and_optimizer())
    assert finish().value("training.steps") == 1


def test_a_quick_turn_leaves_the_scripts_switch_interval_to_it_and_to_a_forked_child():
    usual = sys.getswitchinterval()
    with switching.quick_turn():
        assert sys.getswitchinterval() < usual / 10
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != usual)
    assert (sys.getswitchinterval(), os.waitpid(child, 0)[1]) == (usual, 0)
    try:
        with switching.quick_turn():
            sys.setswitchinterval(0.25)
        assert sys.getswitchinterval() == pytest.approx(0.25)
    finally:
        sys.setswitchinterval(usual + 1e-9)


@pytest.mark.parametrize("is_on", [True, False])
def test_no_garbage_is_collected_while_a_stack_is_read_and_the_collector_is_left_as_it_was(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        assert stacks._uninterrupted(not gc.isenabled() for _ in range(2)) == [True, True]
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


@pytest.mark.parametrize("accelerated", [True, False])
def test_on_a_gpu_a_line_that_waits_for_the_device_is_charged_nothing(accelerated):
    class Loss:
        def item(self):
            return Places().of(stacks.frames_up_to(sys._getframe(1)), "other", accelerated)

    found = Loss().item()
    assert (found is None) == accelerated


def test_a_thread_that_has_ended_has_no_stack():
    assert stacks.frames_of(1) == []


def test_compilation_is_timed_apart_and_recompilations_have_the_compilers_reason(report):
    def backend(graph, _):
        compiled.append(time.sleep(0.2))
        return graph

    (model, optimizer), compiled = model_and_optimizer(), []
    fast = torch.compile(model, backend=backend, dynamic=False)
    for rows in 2, 2, 3, 3, 4, 4:
        step(fast, optimizer, torch.ones(rows, 8))
    with torch.no_grad():
        fast.eval()(torch.ones(4, 8))
    found = report()
    times = found["phase_seconds"]
    assert (found["recompilations"], len(compiled)) == (3, 4)
    assert "size mismatch at index 0" in found["recompilation_reasons"][0]["reason"]
    assert times["compilation"] >= 0.8 > 2 * (times["forward"] + times["evaluation"])


@pytest.mark.parametrize(
    ("reason", "shown"),
    [
        ("0/1: L['prompt'] == 'my # text'  # if prompt == key:  # a.py:3", "L['prompt'] == '...'"),
        ('name == "it\'s"', "name == '...'"),
        (
            "tensor 'L['x']' size mismatch at index 0. expected 2",
            "tensor 'L['x']' size mismatch at index 0. expected 2",
        ),
        ("word in ['private', 'words']", "word in ['...', '...']"),
        ("words == ['private']", "words == ['...']"),
    ],
)
def test_a_reason_has_no_text_of_the_scripts_and_no_source(reason, shown):
    assert shown_reason(reason) == shown


def tied():
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False), nn.Linear(100, 100))
    model[1].weight = nn.Parameter(model[0].weight.data.t())
    return model, torch.optim.Adam(model[2].requires_grad_().parameters(), foreach=False)


def test_memory_is_split_with_shared_storage_counted_once(report):
    model, optimizer = tied()
    model[:2].requires_grad_(False)
    step(model, optimizer, torch.ones(4, 100))
    held, trained = report()["memory"], 4 * (100 * 100 + 100)
    assert (held["where"], held["weights"], held["gradients"]) == ("host", 4 * 100 * 100 + trained, trained)
    assert held["optimizer_state"] == 2 * trained + 2 * 4  # with each one's count of steps
    assert held["rest"] > 0


def test_a_failed_allocation_has_the_parts_and_the_batchs_shape(finish):
    model, optimizer = tied()
    step(model, optimizer, torch.ones(4, 100))
    with pytest.raises(RuntimeError, match="allocate"):
        model(torch.ones(1, 1, 100).expand(2**20, 2**20, 100))
    (event,) = finish().named("out_of_memory")
    assert event["training.batch.shapes"] == "[1048576, 1048576, 100]"
    assert event["training.memory.weights"] == 4 * (2 * 100 * 100 + 100)
