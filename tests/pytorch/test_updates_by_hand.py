import pytest
import torch
from support.training import counts, model_and_optimizer, step
from torch import nn
from torch.utils.data import DataLoader

import otel_train


@torch.no_grad()
def in_place(weight):
    weight -= 0.01 * weight.grad


def through_data(weight):
    weight.data.add_(weight.grad, alpha=-0.01)


def new_data(weight):
    weight.data = weight.data - 0.01 * weight.grad


UPDATES = pytest.mark.parametrize("update", [in_place, through_data, new_data])


def train(model, batches, update=in_place, accumulate=1):
    for number, x in enumerate(batches, 1):
        model(x).square().mean().backward()
        if number % accumulate == 0:
            for weight in model.parameters():
                update(weight)
            model.zero_grad()


@UPDATES
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loader", [True, False])
def test_a_loop_with_no_optimizer_is_a_training(finish, update, accumulate, loader):
    data = torch.randn(48, 4)
    train(nn.Linear(4, 1), DataLoader(data, 4) if loader else data.split(4), update, accumulate)
    seen = finish()
    assert counts(seen) == (12 / accumulate, 48, loader, 0)
    assert (seen.info["training.parameters"], seen.info["training.source.steps"]) == (5, "weights")
    flops = seen.value("training.step.throughput") * accumulate * 2 * 2 * 4 * 4
    assert seen.value("training.flop.throughput") == pytest.approx(flops)


@UPDATES
def test_plain_tensors_train_too_and_steps_go_on_after_they_have_converged(finish, update):
    weight, losses = torch.zeros(1, requires_grad=True), []
    for _ in range(200):
        loss = 20 * (weight - 3).square().sum()
        loss.backward()
        update(weight)
        weight.grad.data.zero_()
        losses.append(loss.item())
    seen = finish()
    assert losses[100] == losses[-1]
    assert (seen.value("training.steps"), seen.step_values("training.loss")[:50]) == (200, losses[:50])


def test_a_save_comes_after_the_update_before_it(finish, tmp_path):
    model = nn.Linear(4, 1)
    train(model, torch.randn(5, 2, 4))
    torch.save(model.state_dict(), tmp_path / "last.pt")
    assert finish().span("training.checkpoint")["training.step.number"] == 5


def test_an_attack_on_the_input_is_no_training_and_one_line_says_that_no_step_was_seen(finish, capsys):
    model, x = nn.Linear(4, 1), torch.ones(2, 4, requires_grad=True)
    for _ in range(5):
        model(x).sum().backward()
        in_place(x)
    assert finish().runs() == []
    (line,) = capsys.readouterr().err.splitlines()
    assert "no steps were seen" in line
    assert "@otel_train.traced_step" in line


def test_a_pruning_before_the_optimizer_is_no_step(finish):
    model = nn.Linear(8, 1)
    train(model, [torch.ones(2, 8)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        step(model, optimizer)
    assert counts(finish()) == (3, 12, 0, 0)


def test_marked_steps_are_not_counted_again(finish):
    model = nn.Linear(4, 1)
    for x in otel_train.step_iterator(torch.randn(6, 2, 4)):
        train(model, [x])
    assert finish().value("training.steps") == 6


def test_an_optimizer_for_another_model_begins_a_new_run(finish):
    train(nn.Linear(4, 1), torch.randn(5, 2, 4))
    step(*model_and_optimizer())
    assert [run.value("training.steps") for run in finish().runs()] == [5, 1]


def test_a_loop_on_autograd_grad_is_told_what_to_add(run_script):
    script = """
        import torch
        weight = torch.ones(2, requires_grad=True)
        for _ in range(3):
            weight = weight - torch.autograd.grad(weight.square().sum(), weight)[0]
    """
    (line,) = run_script(script).stderr.splitlines()
    assert "no steps were seen" in line
