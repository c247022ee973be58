"""A large model's parameters are not all read at each call. Its FLOPs must follow a freeze all the same."""

import pytest
import torch
from support.training import learn
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS, ROWS, WIDTH = 40, 4, 8
PRODUCT = 2 * ROWS * WIDTH * WIDTH


class Stack(nn.Module):
    def __init__(self, layer, recomputes=False):
        super().__init__()
        self.layers, self.recomputes, self.depth = nn.ModuleList(layer() for _ in range(LAYERS)), recomputes, LAYERS

    def forward(self, x):
        for at, layer in enumerate(self.layers[: self.depth]):
            x = (checkpoint(layer, x, use_reentrant=True) if self.recomputes and at else layer(x)).tanh()
        return x


def linear():
    return nn.Linear(WIDTH, WIDTH)


def convolution():
    return nn.Conv1d(WIDTH, WIDTH, 1)


def by_formula(model):
    """One product forward, one for a trained weight, and one for an input that has a trained layer before it."""
    trained = [layer.weight.requires_grad for layer in model.layers[: model.depth]]
    return PRODUCT * sum(1 + each + any(trained[:at]) for at, each in enumerate(trained))


def trained_flops(finish, model, change, steps=60):
    """The formula's, and ours. Step 40 lies between two checks of the count."""
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=1e-3), 0
    shape = (ROWS, WIDTH, 1) if isinstance(model.layers[0], nn.Conv1d) else (ROWS, WIDTH)
    for step in range(steps):
        change(step)
        learn(optimizer, model(torch.randn(shape)).sum())
        expected += by_formula(model)
    return expected, finish().value("training.flops")


@pytest.mark.parametrize(
    ("layer", "recomputes", "changed"),
    [
        (linear, False, slice(20, 21)),
        (linear, False, slice(0, LAYERS - 1)),
        (linear, True, slice(20, 21)),
        (convolution, False, slice(0, 1)),
        (convolution, False, slice(10, 20)),
    ],
)
@pytest.mark.parametrize("freezes", [True, False])
def test_a_freeze_or_an_unfreeze_counts_from_its_step(finish, layer, recomputes, changed, freezes):
    model = Stack(layer, recomputes)
    part = model.layers[changed].requires_grad_(freezes)
    expected, found = trained_flops(finish, model, lambda step: step == 40 and part.requires_grad_(not freezes))
    assert found == pytest.approx(expected, rel=1e-12)


def test_halves_that_are_frozen_in_turn_count_exactly(finish):
    model = Stack(linear)
    expected, found = trained_flops(
        finish, model, lambda step: model.layers[:20].requires_grad_(step < 40 or bool(step % 2))
    )
    assert found == pytest.approx(expected, rel=1e-12)


def test_one_convolution_that_is_frozen_in_the_middle_is_seen_within_a_few_calls(finish):
    model = Stack(convolution)
    expected, found = trained_flops(finish, model, lambda step: step == 40 and model.layers[20].requires_grad_(False))
    assert expected <= found < expected + PRODUCT * LAYERS / 6


def test_a_model_that_takes_another_path_is_counted_again_at_the_next_step(finish):
    model = Stack(linear)
    expected, found = trained_flops(finish, model, lambda step: step == 40 and setattr(model, "depth", LAYERS // 2))
    assert expected <= found <= expected + 3 * PRODUCT * LAYERS // 2
