"""Expected values are counted by hand: two FLOPs for each multiply-add."""

import pytest
import torch
from support.training import learn
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.bias = function, nn.ModuleList(layers), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.function(x, *self.layers) + self.bias


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x @ x.t()

    @staticmethod
    def backward(context, gradient):
        return None


def linear():
    return nn.Linear(8, 8, bias=False)


def checkpointed(reentrant):
    return Around(lambda x, layer: checkpoint(lambda y: layer(y).tanh(), x, use_reentrant=reentrant), linear())


def train(model, inputs, loss=torch.sum):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for x in inputs:
        learn(optimizer, loss(model(x)))


@pytest.mark.parametrize(
    ("model", "shape", "flops"),
    [
        pytest.param(linear, (4, 8), 1536, id="linear"),
        pytest.param(lambda: Around(lambda x, f: f(x), linear().requires_grad_(False)), (4, 8), 1024, id="frozen"),
        pytest.param(lambda: checkpointed(False), (4, 8), 1536, id="recomputed"),
        pytest.param(
            lambda: Around(lambda x: functional.scaled_dot_product_attention(x, x, x)),
            (1, 2, 8, 4),
            6144,
            id="attention",
        ),
        pytest.param(lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 3 * 2 * (2 * 6 * 9) * (2 * 9), id="conv"),
        pytest.param(lambda: nn.ConvTranspose1d(4, 6, 3, 2), (2, 4, 5), 3 * 2 * (2 * 4 * 5) * (6 * 3), id="transposed"),
        pytest.param(
            lambda: Around(lambda x, f: f(x)[0], nn.LSTM(8, 4)), (5, 3, 8), 3 * 2 * 15 * 16 * (8 + 4), id="lstm"
        ),
        pytest.param(
            lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            (3, 5, 8),
            3 * 2 * 15 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8),
            id="transformer",
        ),
    ],
)
def test_flops_match_the_hand_count(finish, model, shape, flops):
    train(model(), [torch.randn(shape, requires_grad=True)] * 5)
    seen = finish()
    assert (seen.value("training.flops"), seen.info["training.source.flops"]) == (5 * flops, "counted")


def test_flops_follow_changing_shapes_and_frozen_weights(finish):
    model = nn.Sequential(linear().requires_grad_(False), linear())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for passes in (3, 5):  # two forward; then one backward, or three
        for rows in (1, 2, 2, 2, 5):
            learn(optimizer, model(torch.randn(rows, 8)).sum())
        model.requires_grad_(passes == 3)
    assert finish().value("training.flops") == 12 * 128 * (3 + 5)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        pytest.param(lambda: checkpointed(True), torch.sum, id="reentrant checkpoint"),
        pytest.param(lambda: Around(lambda x, f: OwnKernel.apply(f(x)), linear()), torch.sum, id="autograd function"),
        pytest.param(lambda: Around(lambda x, f: f(x, x), nn.Bilinear(8, 8, 2)), torch.sum, id="unknown operator"),
        pytest.param(linear, lambda y: (y @ y.t()).sum(), id="work outside the model"),
        pytest.param(lambda: Around(lambda x, f: torch.vmap(f)(x), linear()), torch.sum, id="vmap"),
        pytest.param(lambda: Around(lambda x, f: f(f(x).detach()), linear()), torch.sum, id="detached branch"),
    ],
)
def test_flops_that_cannot_be_counted_are_absent_and_the_summary_says_why(finish, capsys, monkeypatch, model, loss):
    monkeypatch.setenv("OTEL_TRAIN_PEAK_FLOPS", "1T")
    train(model(), [torch.randn(4, 8, requires_grad=True)] * 8, loss)
    seen = finish()
    assert [seen.value(f"training.{name}") for name in ("flops", "flop.throughput", "mfu")] == [None] * 3
    assert "FLOPs and MFU: set OTEL_TRAIN_FLOPS_PER_STEP (" in capsys.readouterr().err


def test_work_that_depends_on_the_data_is_not_taken_for_constant(finish):
    model = Around(lambda x, layer: layer(x[x[:, 0] > 0]), linear())
    train(model, [torch.arange(4.0)[:, None].expand(4, 8) - shift for shift in (0, 1, 2, 0, 1, 2)])
    assert finish().value("training.flops") is None


def test_every_run_has_its_count_checked_even_with_the_same_optimizer(finish):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for steps in (5, 1, 5):
        for _ in range(steps):
            outputs = model(torch.randn(4, 8))
            learn(optimizer, (outputs @ outputs.t()).sum())
        seen = finish()
    assert [run.value("training.flops") for run in seen.runs()] == [None] * 3
