"""Matrix work inside an autograd function costs what the same work would as ordinary layers."""

import pytest
import torch
from support.training import learn
from torch import nn
from torch.utils.checkpoint import checkpoint

BODY, HEAD = 2 * 4 * 8 * 8, 2 * 4 * 8 * 8  # square, so that shapes alone can't tell the products apart


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x if context.needs_input_grad[1] else None


class Recomputing(torch.autograd.Function):
    """Keeps no logits, and casts its operands chunk by chunk."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return torch.cat([x.double() @ part.double().T for part in weight.split(4)], 1).tanh().float()

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        logits = torch.cat([x.double() @ part.double().T for part in weight.split(4)], 1).float()
        gradient = gradient * (1 - logits.tanh() ** 2)
        by_weight = torch.zeros_like(weight).addmm_(gradient.T, x) if context.needs_input_grad[1] else None
        return gradient @ weight, by_weight


class Early(torch.autograd.Function):
    """Takes the gradients in its forward pass."""

    @staticmethod
    def forward(context, x, weight):
        logits = x @ weight.T
        gradient = torch.ones_like(logits)
        context.gradients = gradient @ weight, gradient.T @ x if context.needs_input_grad[1] else None
        return logits.sum()

    @staticmethod
    def backward(context, scale):
        return tuple(None if each is None else scale * each for each in context.gradients)


class HiddenBackward(Plain):
    @staticmethod
    def backward(context, gradient):
        return tuple(map(torch.zeros_like, context.saved_tensors))


class Failing(Plain):
    @staticmethod
    def backward(context, gradient):
        raise ZeroDivisionError


class Model(nn.Module):
    def __init__(self, head, frozen=False):
        super().__init__()
        self.head, self.body = head, nn.Linear(8, 8, bias=False)
        self.weight = nn.Parameter(torch.randn(8, 8), requires_grad=not frozen)

    def forward(self, x):
        return self.head(self.body(x), self.weight)


def flops_of(finish, model, loss=torch.mean):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(12):
        learn(optimizer, loss(model(torch.randn(4, 8))))
    return finish().value("training.flops")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("function", [Plain, Recomputing, Early])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_product_counts_once(finish, function, frozen, reentrant):
    def head(*args):
        return (
            function.apply(*args) if reentrant is None else checkpoint(function.apply, *args, use_reentrant=reentrant)
        )

    assert flops_of(finish, Model(head, frozen)) == 12 * (2 * BODY + (3 - frozen) * HEAD)


def test_gradients_from_a_kernel_of_its_own_leave_the_flops_absent(finish):
    assert flops_of(finish, Model(HiddenBackward.apply)) is None


@pytest.mark.parametrize("frozen", [False, True])
def test_a_function_outside_any_model_leaves_the_flops_absent(finish, frozen):
    model = Model(lambda x, _: x, frozen)
    assert flops_of(finish, model, lambda x: Early.apply(x, model.weight)) is None


def test_an_error_in_its_backward_pass_leaves_nothing_watched(finish):
    with pytest.raises(ZeroDivisionError):
        flops_of(finish, Model(Failing.apply))
    assert torch.utils.checkpoint.CheckpointFunction.forward.__module__ == "torch.utils.checkpoint"
