"""Where a NaN began, which batch a spike came with, and what led up to a divergence."""

import math

import pytest
import torch
from support.reports import findings_in
from support.training import learn
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import otel_train

READS_GRAPHS = hasattr(torch._C._autograd.SavedTensor, "data")
needs_graphs = pytest.mark.skipif(not READS_GRAPHS, reason="this PyTorch does not show which saved values have hooks")
BAD = 37
BATCH = list(range(32, 40))  # the fifth


class Net(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.norm, self.middle = nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 6)
        self.head, self.between, self.calls = nn.Linear(6, 1), between, 0

    def forward(self, x):
        self.calls += 1
        hidden = self.middle(self.norm(self.first(x)).relu())
        return self.head(self.between(hidden) if self.calls == 5 else hidden)


def train(model, bad=None, loss=functional.mse_loss, kind=torch.optim.Adam, clips=False, **loading):
    columns = [torch.randn(64, 4), torch.randn(64, 1)]
    if bad is not None:
        columns[bad][BAD, 0] = math.nan
    optimizer = kind(model.parameters(), 0.01)
    for x, y in DataLoader(TensorDataset(*columns), 8, **loading):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def origin(report):
    return tuple(findings_in(report())["diverged"]["origin"].values())


@pytest.mark.parametrize("loading", [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 2}])
def test_a_bad_sample_is_named_by_its_index(report, capsys, loading):
    train(Net(), bad=0, **loading)
    assert origin(report) == ("input", None, None, [BAD])
    assert f"indices at fault: {BAD}" in capsys.readouterr().err


def test_a_bad_sample_is_named_in_a_compiled_model(report):
    train(torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), backend="aot_eager"), bad=0)
    assert origin(report) == ("input", None, None, [BAD])


def test_a_collate_function_of_the_scripts_may_reorder_the_rows_so_the_whole_batch_is_named(report):
    train(Net(), bad=0, collate_fn=lambda rows: default_collate(rows[::-1]))
    assert origin(report) == ("input", None, None, BATCH)


def test_no_index_is_given_once_the_loop_has_skipped_a_batch(report):
    data, model = torch.randn(64, 4), Net()
    data[BAD] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for at, x in enumerate(DataLoader(data, 8)):
        if at >= 2:
            learn(optimizer, model(x).mean())
    assert origin(report)[3] in (None, [BAD])


@needs_graphs
@pytest.mark.parametrize("loss", [functional.mse_loss, lambda output, y: (output - y).square().mean()])
def test_a_bad_label_is_an_input_and_no_layer_is_blamed(report, loss):
    train(Net(), bad=1, loss=loss)
    assert origin(report) == ("input", None, None, [BAD])


def after_a_mask(hidden):
    return (-hidden.masked_fill(torch.arange(6) > 3, -math.inf).softmax(1)).log()


@needs_graphs
@pytest.mark.parametrize(
    ("between", "operation"),
    [
        (lambda x: (x - 9).log() * 2 + 1, "log"),
        (lambda x: (x - 9).sqrt(), "sqrt"),
        (lambda x: (x + 200).exp().view(-1, 6), "exp"),
        (lambda x: x / x.relu().sum().detach().mul(0), "div"),
        (lambda x: x.masked_fill(torch.tensor(True), -math.inf).softmax(1), "softmax"),
        (after_a_mask, "log"),
    ],
)
def test_an_activation_is_named_by_its_operator_and_the_module_before(report, between, operation):
    train(Net(between))
    assert origin(report) == ("activation", "middle", operation, BATCH)


@needs_graphs
def test_nan_that_the_model_fills_in_is_not_blamed_for_a_later_one(report):
    model = Net(lambda x: (x - 9).log())
    model.first.register_forward_pre_hook(lambda _, given: given[0].nan_to_num())
    train(model, bad=0)
    assert origin(report)[:3] == ("activation", "middle", "log")


def test_a_checkpointed_part_is_not_run_again_for_the_search(report):
    calls = []

    def part(x):
        calls.append(None)
        return (x - 9).log().tanh()

    train(Net(lambda x: checkpoint(part, x, use_reentrant=False)))
    assert (origin(report)[2], len(calls)) == (None, 2)


def no_derivative(hidden):
    return hidden + (hidden * 0).sqrt()


@pytest.mark.parametrize(
    ("kind", "clips"), [(torch.optim.Adam, False), (torch.optim.SGD, False), (torch.optim.Adam, True)]
)
def test_a_bad_gradient_is_told_from_the_weights_that_it_spoils(report, kind, clips):
    train(Net(no_derivative), kind=kind, clips=clips)
    is_seen = not clips or hasattr(nn.utils, "clip_grads_with_norm_")
    assert origin(report) == ("gradient", "middle" if is_seen else None, None, BATCH)


def test_a_rerun_that_inspects_the_step_gives_the_gradients_operator(report):
    otel_train.init(inspect_step=6)
    train(Net(no_derivative), clips=True)
    assert origin(report) == ("gradient", "middle", "sqrt", BATCH)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_bad_weight_is_named_and_its_batch_is_not(report, kind):
    def spoil(*_):
        if model.calls == 4:
            model.norm.bias.data[0] = math.nan

    (model := Net()).register_forward_pre_hook(spoil)
    train(model, kind=kind)
    assert origin(report) == ("weight", "norm", None, None)


def test_a_spike_has_its_batchs_indices(finish, report):
    labels = torch.randn(1600, 1) / 10 + 1
    labels[1203] = 100
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 1e-5)
    for x, y in DataLoader(TensorDataset(torch.zeros(1600, 4), labels), 8):
        learn(optimizer, functional.mse_loss(model(x), y))
    (event,) = finish().named("loss_spike")
    assert event["training.batch.samples"] == "1200,1201,1202,1203,1204,1205,1206,1207"
    assert [(each["step"], each["samples"]) for each in report()["anomalies"]] == [(151, list(range(1200, 1208)))]


def test_a_divergence_shows_the_rate_the_warm_up_and_the_block_that_grew_first(report):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.calm, self.hot = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, x):
            return (self.calm(x / 10) - torch.randn(64, 1)).square().mean() + (
                self.hot(x) - torch.randn(64, 1)
            ).square().mean()

    optimizer = torch.optim.SGD((model := Pair()).parameters(), 2.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 400)
    for _ in range(160):
        learn(optimizer, model(torch.randn(64, 4) * 1.5))
        schedule.step()
    found = findings_in(report())["diverged"]
    said = "\n".join(found["evidence"])
    assert f"The learning rate was {found['step'] / 200:.3g}, and still warming up" in said
    assert "The gradient norm was about" in said
    assert "The first gradient to grow was that of hot" in said
