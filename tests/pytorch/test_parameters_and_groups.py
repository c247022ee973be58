import copy

import pytest
import torch
from support.training import counts, learn, model_and_optimizer, regression, step
from torch import nn
from torch.optim.swa_utils import AveragedModel

import otel_train


class Holder(nn.Module):
    def __init__(self, name, make, runs):
        super().__init__()
        self.online, self.other = nn.Linear(8, 8), name if runs else None
        self.add_module(name, make(self.online).requires_grad_(False))

    def forward(self, x):
        return self.online(x) + (getattr(self, self.other)(x) if self.other else 0)


@pytest.mark.parametrize(
    ("name", "make", "runs", "parameters"),
    [
        ("slow", AveragedModel, False, 72),
        ("spare", copy.deepcopy, False, 72),
        ("target_encoder", copy.deepcopy, True, 72),
        ("backbone", copy.deepcopy, True, 144),
        ("head", lambda _: nn.Linear(8, 1), False, 81),
    ],
)
def test_a_frozen_part_counts_unless_it_is_a_copy(finish, name, make, runs, parameters):
    model = Holder(name, make, runs)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in 4, 4, 2:
        step(model, optimizer, torch.ones(rows, 8))
    assert [finish().info[f"training.{each}"] for each in ("parameters", "trainable_parameters")] == [parameters, 72]


def test_a_parameter_outside_the_layers_that_are_called_counts(finish):
    layer, deviation = nn.Linear(8, 2), nn.Parameter(torch.ones(2))
    learn(torch.optim.SGD([*layer.parameters(), deviation], 0.1), (layer(torch.ones(4, 8)) * deviation).sum())
    assert finish().info["training.parameters"] == 20


def test_a_model_that_is_updated_through_a_master_copy_counts_once(finish):
    model = nn.Linear(8, 2).bfloat16()
    optimizer = torch.optim.SGD([nn.Parameter(each.detach().float()) for each in model.parameters()], 0.1)
    step(model, optimizer, torch.ones(4, 8).bfloat16())
    assert finish().info["training.parameters"] == 18


def test_one_call_of_the_optimizer_for_each_group_is_one_step(finish):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in model])
    groups = optimizer.param_groups
    for x, _ in regression(40):
        model(x).sum().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    assert counts(finish()) == (10, 40, 1, 0)


def test_updates_whose_backward_passes_are_unseen_are_steps_even_with_new_parameters(finish):
    model, optimizer = model_and_optimizer()
    step(model, optimizer)
    for _ in range(3):
        optimizer.step()
    optimizer.param_groups[0]["params"] = list((model := nn.Linear(8, 1)).parameters())
    for _ in range(3):
        step(model, optimizer)
    assert finish().value("training.steps") == 7


def test_hyperparameters_are_the_groups_own_from_before_any_warm_up(finish):
    model = nn.Linear(8, 1)
    groups = [{"params": [model.bias], "weight_decay": 0.0}, {"params": [model.weight], "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW([{**group, "lr": 0.02} for group in groups])
    for group in optimizer.param_groups:
        group["lr"] = 1e-6
    step(model, optimizer)
    run, prefix = finish().span("training.run"), "training.hyperparameter.optimizer.0."
    names = "lr", "weight_decay", "group.0.weight_decay", "group.1.weight_decay"
    assert [run[prefix + name] for name in names] == [0.02, 0.1, 0.0, 0.1]
    assert prefix + "group.0.lr" not in run.attributes


def test_a_short_last_accumulation_has_the_mean_of_its_own_losses(finish):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer, loader = accelerator.prepare(*model_and_optimizer(), regression(12, 2))
    for number, (x, _) in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).sum() * 0 + number)
            optimizer.step()
    assert finish().step_values("training.loss") == [1.5, 4.5]


def restore(optimizer, steps):
    state = {"step": torch.tensor(float(steps)), "exp_avg": torch.zeros(8, 8), "exp_avg_sq": torch.zeros(8, 8)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})


@pytest.mark.parametrize(("stepped", "number"), [("restored", 501), ("fresh", 1)])
def test_running_out_of_memory_after_a_resume_is_in_the_next_step(finish, stepped, number):
    def run_out(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    model, optimizer = model_and_optimizer(torch.optim.Adam)
    restore(optimizer, 500)
    if stepped == "fresh":
        step(model, torch.optim.Adam(model.parameters()))
        assert finish().value("training.run.step") == number
        return
    model.register_forward_hook(run_out)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        step(model, optimizer)
    assert [event["training.step.number"] for event in finish().named("out_of_memory")] == [number]


def test_a_declared_start_overrides_a_restored_optimizers(finish):
    otel_train.init(start_step=40)
    model, optimizer = model_and_optimizer(torch.optim.Adam)
    restore(optimizer, 500)
    with otel_train.step():
        step(model, optimizer)
    assert finish().value("training.run.step") == 41
